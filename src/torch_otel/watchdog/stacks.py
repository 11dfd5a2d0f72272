"""The job's Python stacks, read from outside it: no signal, no pause, and no need of its GIL."""

import functools
import subprocess
import zlib
from importlib import metadata

import msgspec

from ..core.stack_text import Frame

_TIMEOUT = 2.0


Stacks = dict[int, list[Frame]]  # by the system's thread id, innermost frame first


class _SpiedFrame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _SpiedThread(msgspec.Struct):
    frames: list[_SpiedFrame]
    os_thread_id: int | None = None


@functools.cache
def py_spy_path() -> str:
    """The job's PATH may not have the environment's programs."""
    files = (file for found in metadata.distributions(name="py-spy") for file in found.files or ())
    return next((str(file.locate()) for file in files if file.name == "py-spy"), "py-spy")


def read_stacks(pid: int) -> tuple[Stacks, str]:
    """The stacks, or none and the reason."""
    command = [py_spy_path(), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        result = subprocess.run(
            command, capture_output=True, timeout=_TIMEOUT, stdin=subprocess.DEVNULL
        )
        if result.returncode:
            return {}, result.stderr.decode(errors="replace").strip().partition("\n")[0][:120]
        threads = msgspec.json.decode(result.stdout, type=list[_SpiedThread])
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        return {}, type(error).__name__
    # Before Python 3.11 it has no ids without pausing the job. The main thread is the oldest.
    return {
        thread.os_thread_id or pid: [Frame(f.filename, f.line, f.name) for f in thread.frames]
        for thread in sorted(threads, key=lambda thread: thread.os_thread_id is not None)
    }, ""


def digest(frames: list[Frame]) -> int:
    """Equal for equal stacks, and 0 for none."""
    return zlib.crc32(repr(frames).encode()) + 1 if frames else 0
