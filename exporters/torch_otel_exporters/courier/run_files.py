"""Writes one process's share of a run folder: OTLP JSON lines in files of bounded total size."""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from ..descriptors import file_size_limit
from ..folders import make_private_folder, open_private
from ..records import FORMAT_VERSION, METRICS
from . import sign_of_life
from .spool import CountLoss

_SEGMENTS = 16


@dataclass(eq=False)
class _Segment:
    """One file, which holds one signal at one priority and is deleted whole."""

    path: str
    signal: str
    important: bool
    size: int = 0
    items: int = 0


class RunFiles:
    """Appends lines to files, each small enough to be deleted alone and to pass `ulimit -f`.

    Past `limit` bytes the oldest routine file goes first, so compiles and the run's end remain.
    """

    def __init__(
        self,
        folder: str,
        limit: int,
        count_loss: CountLoss,
        tell: Callable[[str], None],
        prefix: str = "",
    ) -> None:
        self._folder, self._limit = folder, limit
        self._count_loss, self._tell = count_loss, tell
        self._prefix = prefix or f"{os.getpid()}-{os.urandom(3).hex()}"
        self._segments: list[_Segment] = []
        self._current: dict[tuple[str, bool], _Segment] = {}
        self._serial = self._size = 0
        self._latest = ""  # the path of the file with the newest totals, once there is one
        self._sign_of_life = sign_of_life.SignOfLife()

    def move(self, folder: str) -> None:
        """What cannot be moved stays where it is."""
        earlier, self._folder = self._folder, folder
        self._sign_of_life.remove()
        with contextlib.suppress(OSError):
            for segment in self._segments:
                make_private_folder(folder)
                segment.path = shutil.move(segment.path, folder)
            self._latest = self._latest and shutil.move(self._latest, folder)
            os.rmdir(earlier)

    def show_alive(self, is_alive: bool) -> None:
        if not is_alive:
            self._sign_of_life.remove()
        elif self._segments:
            self._sign_of_life.renew(sign_of_life.path_for(self._folder, self._prefix))

    def replace_latest(self, line: bytes) -> None:
        """The totals of every second would soon fill the folder, so one file has only the newest."""
        path = os.path.join(
            self._folder, f"{METRICS}-{self._prefix}-latest.v{FORMAT_VERSION}.jsonl"
        )
        partial = os.path.join(self._folder, f".{self._prefix}.tmp")
        with contextlib.suppress(OSError):
            if len(line) < min(file_size_limit(), self._limit // _SEGMENTS):
                make_private_folder(self._folder)
                with open(partial, "wb", opener=open_private) as file:
                    file.write(line + b"\n")
                os.replace(partial, path)
                self._latest = path

    def write(self, signal: str, line: bytes, items: int, important: bool) -> None:
        stream = (signal, important)
        segment = self._current.get(stream)
        largest = min(self._limit // _SEGMENTS, file_size_limit() - len(line) - 1)
        if segment is None or segment.size > max(largest, 0):
            self._serial += 1
            name = f"{signal}-{self._prefix}-{self._serial:04d}.v{FORMAT_VERSION}.jsonl"
            segment = self._current[stream] = _Segment(os.path.join(self._folder, name), *stream)
            self._segments.append(segment)
        try:
            make_private_folder(self._folder)
            with open(segment.path, "ab", opener=open_private) as file:
                file.write(line + b"\n")
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(segment.path, segment.size)
            self._count_loss("disk_error", signal, items)
            self._tell(f"cannot write the run folder {self._folder} ({error.strerror})")
            return
        if signal == METRICS and self._latest:
            self.replace_latest(line)
        segment.size += len(line) + 1
        segment.items += items
        self._size += len(line) + 1
        self._trim()

    def _trim(self) -> None:
        while self._size > self._limit:
            finished = [s for s in self._segments if s not in self._current.values()]
            victim = min(finished or self._segments, key=lambda segment: segment.important)
            self._segments.remove(victim)
            self._current = {key: s for key, s in self._current.items() if s is not victim}
            self._size -= victim.size
            with contextlib.suppress(OSError):
                os.unlink(victim.path)
            self._count_loss("run_folder_full", victim.signal, victim.items)
            self._tell(f"{self._folder} is at its size limit; its oldest routine data is dropped")
