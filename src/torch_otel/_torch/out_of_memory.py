"""The allocator's own figures at the moment when a device ran out of memory.

Torch gives them only in the error's text (2.8 to 2.16). By the time that we see the error, the
tensors of the failed call may have been freed.
"""

import re

_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_FIGURES = {
    "requested": f"Tried to allocate {_SIZE}",
    "capacity": f"total capacity of {_SIZE}",
    "free": f"of which {_SIZE} is free",
    "allocated": f"{_SIZE} is allocated by PyTorch",
    "unused": f"{_SIZE} is reserved by PyTorch but unallocated",
}
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def figures(error: BaseException) -> dict[str, int]:
    """The figures of an out-of-memory error, in bytes. Any other error has none."""
    if type(error).__name__ != "OutOfMemoryError" or not error.args:
        return {}
    found = {name: re.search(pattern, str(error.args[0])) for name, pattern in _FIGURES.items()}
    return {name: int(float(size[1]) * _UNITS[size[2]]) for name, size in found.items() if size}
