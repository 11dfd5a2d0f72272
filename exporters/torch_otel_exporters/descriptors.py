"""File descriptors inside a program that may close any of them and reuse their numbers."""

import fcntl
import logging
import os
import resource
import sys

from .job_signals import suppress

_log = logging.getLogger("torch_otel")


def move_high(descriptor: int) -> int:
    """Renumber a descriptor, clear of the standard streams and of the program's next files."""
    try:
        lowest = min(os.sysconf("SC_OPEN_MAX") // 2, 512)
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(lowest, 3))
    finally:
        os.close(descriptor)


def file_size_limit() -> int:
    """The bytes that `ulimit -f` allows a file. A write beyond them raises SIGXFSZ."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit < 0 else limit


def has_stderr() -> bool:
    """False if descriptor 2 is closed, or is now a file that the program opened for itself."""
    with suppress(OSError):
        return sys.__stderr__ is not None and os.get_inheritable(2)
    return False


def warn(message: str) -> None:
    """Log a warning, unless it would land in a file that has taken stderr's number."""
    if has_stderr() or _log.hasHandlers() or sys.stderr is not sys.__stderr__:
        _log.warning("torch-otel: %s", message)


class OwnedFile:
    """A descriptor and the identity of its file, which shows whether the number is still ours.

    Its owner calls `close`. There is no finalizer, since Python discards an exception that a
    signal handler raises inside one.
    """

    _open_flags = os.O_RDWR

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        found = os.fstat(descriptor)
        self.inode, self.device = found.st_ino, found.st_dev

    def is_intact(self) -> bool:
        return self._is_at(self.descriptor)

    def close(self) -> None:
        if self.is_intact():
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def reopen_from(self, pid: int) -> bool:
        """Get the file back from another process that has it open. True if that worked."""
        with suppress(OSError):
            for path in filter(self._is_at, open_files(pid)):
                self.descriptor = move_high(os.open(path, self._open_flags))
                break
        return self.is_intact()

    def _is_at(self, where: int | str) -> bool:
        with suppress(OSError):
            found = os.stat(where)
            return (found.st_ino, found.st_dev) == (self.inode, self.device)
        return False


def open_files(pid: int) -> list[str]:
    """A path to each file that a process has open."""
    with suppress(OSError):
        return [f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")]
    return []
