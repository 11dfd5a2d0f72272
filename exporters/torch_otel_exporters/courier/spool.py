"""Encoded requests that wait on disk, one to a file, until an endpoint has answered for them."""

import contextlib
import fcntl
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..folders import make_private_folder, open_private
from ..records import FORMAT_VERSION
from ..settings import MEGABYTE

# order-signal-items-priority.vN.pb; the halves of a split request add a digit to its order.
FILE_NAME = re.compile(r"(\d+)-(traces|metrics|logs)-(\d+)-(important|routine)\.v(\d+)\.pb")
_MEMORY_LIMIT = 8 * MEGABYTE
_BLOCK = 4096  # the least room that a file takes on a disk

CountLoss = Callable[[str, str, int], None]  # reason, signal, items


def size_on_disk(size: int) -> int:
    return max(_BLOCK, size)


@dataclass(eq=False)
class Batch:
    """One encoded request in the spool."""

    order: str  # twelve digits, and one more for each time that it was halved
    signal: str
    items: int
    important: bool
    size: int
    body: bytes | None = None  # only when the disk would not take it
    in_flight: bool = False

    @property
    def file_name(self) -> str:
        priority = "important" if self.important else "routine"
        return f"{self.order}-{self.signal}-{self.items}-{priority}.v{FORMAT_VERSION}.pb"


class Spool:
    """A bounded queue for each signal. When it is full, the oldest routine requests go first."""

    def __init__(
        self, folder: str, limit: int, count_loss: CountLoss, tell: Callable[[str], None]
    ) -> None:
        self.folder = folder
        self.changed = threading.Condition()
        self.size = 0
        self._limit, self._count_loss, self._tell = limit, count_loss, tell
        self._batches: dict[Batch, None] = {}  # an ordered set
        self._memory = self._serial = 0
        self._lock_descriptor: int | None = None
        if os.path.isdir(folder):
            self._adopt_files()

    def _adopt_files(self) -> None:
        self._claim_folder()
        for match in filter(None, map(FILE_NAME.fullmatch, sorted(os.listdir(self.folder)))):
            name, (order, signal, items, priority, version) = match.string, match.groups()
            if int(version) > FORMAT_VERSION:
                raise ValueError(f"{name} was written by a newer torch-otel; upgrade to send it")
            size = size_on_disk(os.path.getsize(os.path.join(self.folder, name)))
            self._batches[Batch(order, signal, int(items), priority == "important", size)] = None
            self.size += size
            self._serial = max(self._serial, int(order[:12]))

    def _claim_folder(self) -> None:
        if self._lock_descriptor is None:
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                raise BlockingIOError(11, "a running job is delivering it", self.folder) from None
            except OSError:
                pass  # a file system without locks
            self._lock_descriptor = descriptor

    def put(self, signal: str, body: bytes, items: int, important: bool, order: str = "") -> None:
        with self.changed:
            self._serial += 1
            size = size_on_disk(len(body))
            batch = Batch(order or f"{self._serial:012d}", signal, items, important, size)
            try:
                self._write(batch, body)
            except OSError as error:
                self._tell(f"cannot write the spool in {self.folder} ({error.strerror})")
                batch.body = body
                self._memory += size
            self._batches[batch] = None
            self.size += size
            self._evict()
            self.changed.notify_all()

    def _write(self, batch: Batch, body: bytes) -> None:
        path = os.path.join(self.folder, batch.file_name)
        make_private_folder(self.folder)
        self._claim_folder()
        try:
            with open(path + ".tmp", "wb", opener=open_private) as file:
                file.write(body)
            os.rename(path + ".tmp", path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(path + ".tmp")
            raise

    def _evict(self) -> None:
        while self.size > self._limit or self._memory > _MEMORY_LIMIT:
            full = self.size > self._limit
            waiting = [b for b in self._batches if not b.in_flight and (full or b.body is not None)]
            if not waiting:
                return
            victim = min(waiting, key=lambda batch: batch.important)
            self.remove(victim)
            self._count_loss("spool_full" if full else "disk_error", victim.signal, victim.items)
            if full:
                self._tell("the spool is full; its oldest routine data is being dropped")

    def take(self, signal: str) -> Batch | None:
        """The next request to send. It stays in the spool until `remove`."""
        with self.changed:
            batch = next((batch for batch in self._batches if batch.signal == signal), None)
            if batch:
                batch.in_flight = True
            return batch

    def read(self, batch: Batch) -> bytes:
        if batch.body is not None:
            return batch.body
        with open(os.path.join(self.folder, batch.file_name), "rb") as file:
            return file.read()

    def remove(self, batch: Batch, keep_file: bool = False) -> None:
        with self.changed:
            del self._batches[batch]
            self.size -= batch.size
            if batch.body is not None:
                self._memory -= batch.size
            elif not keep_file:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(self.folder, batch.file_name))
            self.changed.notify_all()

    def waiting(self) -> list[Batch]:
        with self.changed:
            return list(self._batches)

    def holds_any(self, batches: set[Batch]) -> bool:
        """True while one of these requests, or a half of one, is still waiting."""
        origins = {batch.order[:12] for batch in batches}
        return any(batch.order[:12] in origins for batch in self.waiting())

    def close(self) -> None:
        """Remove the folder, and its run's folder, if nothing is left in them."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None
            with contextlib.suppress(OSError):
                os.rmdir(self.folder)
                os.rmdir(os.path.dirname(self.folder))
