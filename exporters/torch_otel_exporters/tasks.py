"""Runs commands that print frames of spans, one at a time and without ever blocking."""

import collections
import os

from . import children
from .descriptors import OwnedFile, move_high
from .job_signals import reraise_if_from_handler, suppress
from .journal import Frame, decode_frames

_READ_LIMIT = 1 << 19


class Tasks:
    """A queue of commands, which its owner moves along by calling `poll`.

    In a job they are detached. Otherwise they are children in this process's group, which can be
    killed with it, and whose failures are counted.
    """

    def __init__(self, is_in_job: bool = True) -> None:
        self.failures = 0
        self._spawn = children.spawn_detached if is_in_job else children.spawn
        self._queue: collections.deque[list[str]] = collections.deque()  # the first may be running
        self._running: tuple[children.Child, OwnedFile] | None = None  # and its output
        self._partial = b""
        self.has_printed = False  # whether the running command has given a frame

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, command: list[str]) -> None:
        self._queue.append(command)

    def repeatable(self) -> list[list[str]]:
        """The commands that could be started afresh without any span being sent twice."""
        return list(self._queue)[self.has_printed :]

    def poll(self) -> list[Frame]:
        """The frames that have been printed since the last call."""
        if self._running is None and self._queue:
            try:
                self._start()
            except OSError:
                reraise_if_from_handler()
                self._finish(failed=True)
        if self._running is None:
            return []
        child, output = self._running
        is_intact = output.is_intact()
        with suppress(BlockingIOError):
            data = os.read(output.descriptor, _READ_LIMIT) if is_intact else b""
            self._partial += data
            if not data and child.poll() is not None:
                output.close()
                self._finish(failed=child.poll() != 0 or not is_intact)
        frames, used = decode_frames(self._partial)
        self._partial = self._partial[used:]
        self.has_printed |= bool(frames)
        return frames

    def is_mid_frame(self) -> bool:
        """True when part of a frame has come, so the next poll should follow at once."""
        return bool(self._partial)

    def _start(self) -> None:
        reading, writing = map(move_high, os.pipe())
        os.set_blocking(reading, False)
        try:
            self._running = self._spawn(self._queue[0], stdout=writing), OwnedFile(reading)
        finally:
            os.close(writing)
            if self._running is None:
                os.close(reading)

    def _finish(self, failed: bool) -> None:
        self.failures += failed
        self._running, self._partial, self.has_printed = None, b"", False
        self._queue.popleft()
