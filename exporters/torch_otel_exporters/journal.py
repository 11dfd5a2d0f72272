"""An append-only file in memory, written by a job and read by its courier.

A write never waits for the reader, is whole even among forked workers, and stays readable when
either side dies. The courier frees what it has put somewhere safe.

The file starts with a page of header, which both sides map, and goes on with frames. An *offset*
counts every byte that was ever written. It equals the position in the file unless `ulimit -f`
has made the writers *rewind*: cut the file back to its header once the courier has caught up.
"""

from __future__ import annotations

import collections
import enum
import fcntl
import marshal
import mmap
import os
import struct
import threading
import zlib
from resource import RLIMIT_FSIZE, getrlimit
from typing import Any, NamedTuple

from .children import parent_pid
from .descriptors import file_size_limit, move_high, open_files
from .job_signals import reraise_if_from_handler, suppress
from .shared_memory import SharedFile, memory_file

NAME = "torch-otel-journal"
LIMIT = 64 << 20
# Routine data stops earlier, which keeps the rest free for what matters most.
ROUTINE_LIMIT = 48 << 20

_START = max(mmap.PAGESIZE, 4096)
_MAGIC = b"\xf7OT\x01"
_FRAME = struct.Struct("<4sIIIB")  # magic, length, checksum, pid, kind
_WORDS, _RUN_ID = slice(0, 256), slice(256, 1280)  # the parts of the header
_READ_SIZE = 1 << 19

# The header's 64-bit words. The courier writes these:
COMMITTED = 0  # the offset before which everything is in the spool or the run folder
SETTLED = 1  # the offset before which every endpoint has answered, as of the last flush
LOSSES = 2  # grows whenever a courier drops something
HEARTBEAT = 3  # grows while the courier works
CHECKPOINT = 4  # where the last checkpoint is in its file
FINISHED = 5  # 1 once the courier reads no more
# The job writes these:
OWNER = 6  # the job's pid
COURIER = 7  # the courier's pid
DEADLINE = 8  # 0 until the job closes the journal; then when it stops waiting, in monotonic ns
# Any writer sets these, under `ulimit -f`:
LIMITED = 9  # 1 once writers must take the file's lock, because one of them may rewind
NEEDS_ROOM = 10  # 1 while a writer waits for the courier to commit
REWOUND = 11  # an offset less its position in the file


class Kind(enum.IntEnum):
    """What a frame's payload is."""

    RESOURCE = 1  # the writer's resource attributes
    OPEN = 2  # a packed span that has started
    SPANS = 3  # packed spans that have ended
    IMPORTANT_SPANS = 4  # the same, but the last to be dropped
    POINTS = 6  # packed measurements since the last such frame
    TASK = 7  # a command to run
    FLUSH = 8  # nothing
    FORGET = 10  # the ids of open spans whose ends were dropped
    FOLDER_LOGS = 11  # log records, as tuples, that are too many for a backend
    RUN_FOLDER = 12  # its new path, once the ranks have agreed on another run id
    IF_EXIT_IS_CLEAN = 13  # a packed span; the job's exit status will come on the courier's stdin
    UNSAMPLED_SPAN = 14  # a packed span that is not sent, but that a report must count


class Frame(NamedTuple):
    pid: int
    kind: int
    payload: Any


def encode_frame(kind: int, payload: Any, pid: int) -> bytes:
    body = marshal.dumps(payload)
    return _FRAME.pack(_MAGIC, len(body), zlib.crc32(body), pid, kind) + body


def _frame_end(data: bytes, position: int) -> int | None:
    """Where the frame at `position` ends, if it is whole and undamaged."""
    if len(data) - position < _FRAME.size:
        return None
    magic, length, checksum, _, _ = _FRAME.unpack_from(data, position)
    end = position + _FRAME.size + length
    is_whole = magic == _MAGIC and length and end <= len(data)
    return end if is_whole and zlib.crc32(data[end - length : end]) == checksum else None


def decode_frames(data: bytes) -> tuple[list[Frame], int]:
    """The whole frames in `data`, and the number of bytes that they used.

    A broken frame at the end is still being written. One before a whole frame is from a worker
    that was killed in the middle of a write, and is skipped.
    """
    frames: list[Frame] = []
    position = used = 0
    while position >= 0:
        end = _frame_end(data, position)
        if end is None:
            position = data.find(_MAGIC, position + 1)
        else:
            pid, kind = _FRAME.unpack_from(data, position)[3:]
            frames.append(Frame(pid, kind, marshal.loads(data[position + _FRAME.size : end])))
            position = used = end
    return frames, used


class Journal(SharedFile):
    """One process's view of the journal, for writing or for reading."""

    _open_flags = os.O_RDWR | os.O_APPEND

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, _START)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        self.header = memoryview(self.memory)[_WORDS].cast("Q")
        self.reset()

    def reset(self) -> None:
        """Start with a free lock and no frames waiting for room, as a forked child must."""
        self.waiting: collections.deque[bytes] = collections.deque()
        self._waiting_bytes = 0
        self.lock = threading.RLock()
        self._is_draining = False

    @classmethod
    def create(cls, run_id: str) -> Journal:
        journal = cls(memory_file(NAME, _START))
        journal.header[COMMITTED], journal.header[OWNER] = _START, os.getpid()
        journal.run_id = run_id
        return journal

    @classmethod
    def of_parent(cls) -> Journal | None:
        """The journal of the parent process's run, if it has one.

        The parent may hold others: a span processor's, which names no run, and its own parent's.
        """
        parent, found = parent_pid(), []
        for path in open_files(parent):
            with suppress(OSError):
                if NAME in os.readlink(path):
                    found.append(cls(move_high(os.open(path, os.O_RDWR))))
        live = [journal for journal in found if journal.run_id and not journal.header[FINISHED]]
        chosen = max(live, key=lambda journal: journal.header[OWNER] == parent, default=None)
        for journal in found:
            if journal is not chosen:
                journal.close()
        return chosen

    @property
    def run_id(self) -> str:
        return self.memory[_RUN_ID].rstrip(b"\0").decode("utf-8", "ignore")

    @run_id.setter
    def run_id(self, run_id: str) -> None:
        self.memory[_RUN_ID] = run_id.encode()[:1024].ljust(1024, b"\0")

    def end(self) -> int:
        """The offset after the last byte. In the middle of a rewind, that is the committed one."""
        return max(self.header[REWOUND] + os.fstat(self.descriptor).st_size, self.header[COMMITTED])

    def append(self, frame: bytes, limit: int) -> bool:
        """False if the courier would be more than `limit` bytes behind, or the file is lost."""
        try:
            # The program may have closed our descriptor, and opened a file of its own in its place.
            found = os.fstat(self.descriptor)
            if found.st_ino != self.inode or found.st_dev != self.device:
                return False
            end = found.st_size + len(frame)
            # Asked every time: one write after the program lowers its limit would raise SIGXFSZ.
            if self.header[LIMITED] or 0 <= getrlimit(RLIMIT_FSIZE)[0] < end + LIMIT:
                return self._append_under_size_limit(frame, limit)
            has_room = end - self.header[COMMITTED] <= limit
            return has_room and os.write(self.descriptor, frame) == len(frame)
        except OSError:
            reraise_if_from_handler()
            return False

    def could_hold(self, frame: bytes) -> bool:
        return _START + len(frame) <= file_size_limit()

    def _append_under_size_limit(self, frame: bytes, limit: int) -> bool:
        self.header[LIMITED] = 1
        with self.lock:
            backlog = self.end() - self.header[COMMITTED] + self._waiting_bytes
            accepted = self.could_hold(frame) and backlog + len(frame) <= limit
            if accepted:
                self._waiting_bytes += len(frame)
                self.waiting.append(frame)
            self.drain()
        return accepted

    def drain(self) -> bool:
        """Write the waiting frames that there is room for now. True if none is left."""
        with self.lock:
            # `_is_draining`: a signal handler that makes a span may have interrupted this method.
            if self.waiting and not self._is_draining and self.is_intact():
                try:
                    self._is_draining = True
                    with suppress(OSError):  # another process has the lock
                        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        self._write_waiting()
                finally:
                    self._is_draining = False
                    fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
            return not self.waiting

    def discard_waiting(self, everything: bool) -> list[Frame]:
        """Give up all waiting frames, or the first ones if a lowered limit has no room for them."""
        discarded = []
        while self.waiting and (everything or not self.could_hold(self.waiting[0])):
            discarded += decode_frames(self._take_waiting())[0]
        return discarded

    def _take_waiting(self) -> bytes:
        self._waiting_bytes -= len(self.waiting[0])
        return self.waiting.popleft()

    def _write_waiting(self) -> None:
        header = self.header
        if header[COMMITTED] == self.end():
            os.ftruncate(self.descriptor, _START)
            header[REWOUND] = header[COMMITTED] - _START
        room = file_size_limit() - os.fstat(self.descriptor).st_size
        while self.waiting and len(self.waiting[0]) <= room:
            room -= os.write(self.descriptor, self._take_waiting())
        header[NEEDS_ROOM] = bool(self.waiting)

    def read(self, offset: int) -> tuple[list[Frame], int]:
        """Some frames from `offset` on, and the offset after them."""
        size = _READ_SIZE
        while offset < self.end():
            rewound = self.header[REWOUND]
            data = os.pread(self.descriptor, size, offset - rewound)
            if rewound == self.header[REWOUND]:
                frames, used = decode_frames(data)
                if used or len(data) < size:
                    return frames, offset + used
                size *= 4
        return [], offset

    def commit(self, offset: int) -> None:
        """Free the memory before `offset`, and then let the writers know, who may rewind."""
        rewound = self.header[REWOUND]
        first, last = ((at - rewound) // _START * _START for at in (self.header[COMMITTED], offset))
        if first < last and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(self.descriptor, last - first, offset=first) as used:
                used.madvise(mmap.MADV_REMOVE)
        self.header[COMMITTED] = offset
