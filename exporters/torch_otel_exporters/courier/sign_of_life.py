"""A small file in the run folder, which tells a report that a process is still running.

Locks would not do: NFS and Lustre have rules of their own for them, or keep them to one node.
"""

import contextlib
import json
import os
import time
from pathlib import Path

from .. import children
from ..folders import open_private

_RENEWED_EVERY, _GOOD_FOR = 5.0, 30.0  # seconds; the second allows for clocks that differ


def path_for(folder: str | Path, prefix: str) -> Path:
    return Path(folder, f".alive-{prefix}")


def _process_table() -> str:
    """Equal for two processes if a pid means the same to both."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


class SignOfLife:
    """Written by the courier, which removes it when the job ends."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._due = 0.0

    def renew(self, path: Path) -> None:
        if path == self._path and time.monotonic() < self._due:
            return
        pid, partial = os.getpid(), path.with_suffix(".tmp")
        started = children.stat_field(pid, children.START_TIME)
        self._path, self._due = path, time.monotonic() + _RENEWED_EVERY
        with contextlib.suppress(OSError):
            with open(partial, "w", opener=open_private) as file:
                json.dump([_process_table(), pid, started, time.time()], file)
            partial.replace(path)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            if self._path:
                self._path.unlink()


def is_alive(path: Path) -> bool:
    """On the courier's own host its process is looked up. Elsewhere the file's age decides."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        table, pid, started, written = json.loads(path.read_bytes())
        if table and table == _process_table():
            is_the_same = children.stat_field(int(pid), children.START_TIME) == started
            return is_the_same and children.is_alive(int(pid))
        return bool(time.time() - written < _GOOD_FOR)
    return False
