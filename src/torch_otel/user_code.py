"""Tells the user's own code from Python's, a library's and ours."""

import functools
import os

_NOT_THE_USERS = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_LAUNCHERS = ("torch-otel", "torchrun")


@functools.lru_cache(maxsize=1024)
def is_users_file(file: str) -> bool:
    is_a_library = "-packages" + os.sep in file or file.startswith(_NOT_THE_USERS)
    return not is_a_library and os.path.basename(file) not in _LAUNCHERS
