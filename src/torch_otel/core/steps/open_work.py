"""Memory shared with the courier, from which it sees what a hung or dead job was doing.

It holds what is too frequent to announce: open ranges, of which the first entry is the last
collective, and open steps. The tap writes both; without it, steps are written here. Last come the
job's status, and a note that its background thread leaves when it stops making progress,
and the log of the spans that wait for their step to be judged.
"""

import enum
import struct
from threading import get_native_id
from typing import NamedTuple

from torch_otel_exporters import job_signals
from torch_otel_exporters.shared_memory import SharedFile, memory_file

from .sampling import StepIds
from .span_log import SpanLog

_RANGE = struct.Struct("=qqQ104s")
_RANGES, _STEPS = 64, 128
_SHARED = struct.Struct("=QQ48s")  # what all steps have in common: StepIds, and their name
# A step's entry is its start, then these words, then the rest of its ids once it has any.
_TOKEN, _NUMBER, _EPOCH_AND_SOURCE, _SPAN_ID = range(1, 5)
_STEP = struct.Struct("=qqqqQQQQ")
_STEP_IDS = struct.Struct("=QQQQ")
_SHARED_AT = _RANGES * _RANGE.size
_STEPS_AT = _SHARED_AT + _SHARED.size
_THREAD_SHIFT = 40  # the thread's id shares a word with the epoch
_STATUS = struct.Struct("=12q16s")
_STATUS_AT = _STEPS_AT + _STEPS * _STEP.size
_PROGRESS, _STEPS_BEGUN, _, _TYPICAL, _IS_RANK, _TRAINS, _BUSY_AT, _FATE, *_REST = range(
    _STATUS_AT // 8, _STATUS_AT // 8 + 13
)
_DEVICE_MEMORY, _WANTS_SAMPLES, _IS_UNREADABLE, _NOTE_SIZE, _PAUSE = _REST
_NOTE_AT, _NOTE_ROOM = _STATUS_AT + _STATUS.size, 32 << 10
_LOG_AT, _SIZE = _NOTE_AT + _NOTE_ROOM, 64 << 10
_ENTRIES = range(_STEPS_AT // 8, _STATUS_AT // 8, _STEP.size // 8)  # the first word of each step's
_MASK = 2**64 - 1
SOURCES = ("explicit", "optimizer")


class OpenStep(NamedTuple):
    """A step's entry as the courier reads it. One that was never kept has derived ids."""

    name: str
    start: int
    token: int
    number: int
    epoch: int
    source: str
    thread: int
    trace_id: int
    span_id: int
    parent_id: int


class OpenRange(NamedTuple):
    """A range's entry as the courier reads it."""

    start: int
    thread: int
    step: int  # its step's token; for the last collective, how many there have been
    name: str


class Fate(enum.IntEnum):
    """What it means if the job ends now, without having run its exit hook."""

    UNWATCHED = 0  # nothing, unless some work is open
    MUST_END_IN_ORDER = 1  # it has died
    # It has called `os._exit(0)`, is becoming another program, or is a Ray worker that has finished.
    LEAVES_ON_PURPOSE = 2


class Status(NamedTuple):
    """How the job is doing."""

    progress: int  # counts the starts of steps, ranges and compiled calls
    steps_begun: int
    stream_reading: int  # twice the progress when it was taken, plus 1 if the stream had work
    typical: int  # the nanoseconds of a step; 0 if none has ended
    is_rank: bool  # of a job with several, and has not ended in good order
    trains: bool  # it has made an optimizer
    busy_at: int  # when it was last seen at work, while it made no progress
    fate: Fate
    device_memory: int  # the bytes in tensors
    wants_samples: bool
    is_unreadable: bool  # the courier, which sets this, may not read the job's memory
    pause: str  # its category, if the job is in one

    @property
    def stream(self) -> str | None:
        """`busy` or `idle`, if the steps' stream has been looked at since the last progress."""
        progress, is_busy = divmod(self.stream_reading, 2)
        return ("idle", "busy")[is_busy] if progress and progress == self.progress else None


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode("utf-8", "replace")


class OpenWork(SharedFile):
    """The job writes, and the courier reads. Times are monotonic.

    Steps write single words, which costs a fraction of a `struct` call when the caches are cold.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        super().__init__(descriptor or memory_file("torch-otel-open-work", _SIZE), _SIZE)
        self._words = memoryview(self.memory).cast("B").cast("q")
        self.span_log = SpanLog(self.memory, _LOG_AT)
        self.posted: dict[int, int] = {}  # the entries that `post` gave out, by token
        self._free = list(_ENTRIES[_STEPS // 2 :])  # the first half is the tap's

    def clear(self) -> None:
        self.memory[:] = bytes(_SIZE)

    def clear_ranges(self) -> None:
        """All but the last collective."""
        self.memory[_RANGE.size : _SHARED_AT] = bytes(_SHARED_AT - _RANGE.size)

    def describe_steps(self, ids: StepIds, name: str) -> None:
        """From these the courier makes the span of a step that was never kept."""
        _SHARED.pack_into(self.memory, _SHARED_AT, *ids, name.encode())

    def post(self, token: int, start: int, number: int, epoch: int, automatic: bool) -> bool:
        """False if no entry is free."""
        try:
            self.posted[token] = entry = self._free.pop()
        except IndexError:
            job_signals.reraise_if_from_handler()
            return False
        words = self._words
        words[entry + _TOKEN] = token
        words[entry + _NUMBER] = number
        words[entry + _EPOCH_AND_SOURCE] = (
            (get_native_id() << _THREAD_SHIFT) + epoch * 2 + automatic
        )
        words[_PROGRESS] += 1
        words[_STEPS_BEGUN] += 1
        words[entry + _SPAN_ID] = 0
        words[entry] = start  # last, since it makes the entry count
        return True

    def identify(self, token: int, trace_id: int, span_id: int, parent_id: int) -> bool:
        """False if the step has no entry."""
        words, ids = self._words, (span_id, parent_id, trace_id >> 64, trace_id & _MASK)
        for entry in _ENTRIES:
            if words[entry + _TOKEN] == token and words[entry]:
                _STEP_IDS.pack_into(self.memory, (entry + _SPAN_ID) * 8, *ids)
                return True
        return False

    def remove(self, token: int) -> None:
        entry = self.posted[token]
        self._words[entry] = 0
        del self.posted[token]
        self._free.append(entry)

    def show_typical(self, nanoseconds: int) -> None:
        self._words[_TYPICAL] = nanoseconds

    def show_rank(self, is_rank: bool) -> None:
        self._words[_IS_RANK] = is_rank

    def show_fate(self, fate: Fate) -> None:
        self._words[_FATE] = fate

    def show_training(self) -> None:
        self._words[_TRAINS] = True

    def show_device_memory(self, allocated: int) -> None:
        self._words[_DEVICE_MEMORY] = allocated

    def show_wish_for_samples(self, is_wanted: bool) -> None:
        self._words[_WANTS_SAMPLES] = is_wanted

    def show_unreadable(self, is_unreadable: bool) -> None:
        self._words[_IS_UNREADABLE] = is_unreadable

    def show_progress(self) -> int:
        self._words[_PROGRESS] += 1
        return self._words[_PROGRESS]

    def show_busy(self, time: int) -> None:
        self._words[_BUSY_AT] = time

    def show_pause(self, category: str) -> None:
        struct.pack_into("16s", self.memory, _PAUSE * 8, category.encode())
        self._words[_PROGRESS] += 1

    def leave_note(self, note: bytes) -> bool:
        """False if it does not fit."""
        self._words[_NOTE_SIZE] = 0
        if len(note) <= _NOTE_ROOM:
            self.memory[_NOTE_AT : _NOTE_AT + len(note)] = note
            self._words[_NOTE_SIZE] = len(note)
        return len(note) <= _NOTE_ROOM

    def note(self) -> bytes:
        return bytes(self.memory[_NOTE_AT : _NOTE_AT + self._words[_NOTE_SIZE]])

    def status(self) -> Status:
        *words, _, pause = _STATUS.unpack_from(self.memory, _STATUS_AT)
        status = Status._make((*words, _text(pause)))
        return status._replace(fate=Fate(status.fate))

    def step(self, start: int, token: int, number: int, epoch: int, source: int) -> OpenStep:
        """One that was never kept."""
        *key, name = _SHARED.unpack_from(self.memory, _SHARED_AT)
        ids = StepIds(*key).trace_id(epoch, number), token, 0
        return OpenStep(_text(name), start, token, number, epoch, SOURCES[source], 0, *ids)

    def steps(self) -> list[OpenStep]:
        found = []
        for entry in _STEP.iter_unpack(self.memory[_STEPS_AT:_STATUS_AT]):
            start, token, number, epoch_and_source, span_id, parent_id, high, low = entry
            if not start:
                continue
            thread, epoch_and_source = divmod(epoch_and_source, 1 << _THREAD_SHIFT)
            step = self.step(start, token, number, *divmod(epoch_and_source, 2))
            if span_id:
                step = step._replace(
                    trace_id=high << 64 | low, span_id=span_id, parent_id=parent_id
                )
            found.append(step._replace(thread=thread))
        return found

    def ranges(self) -> tuple[OpenRange | None, list[OpenRange]]:
        """The last collective that was enqueued, and the ranges that are open."""
        last, *others = (
            OpenRange(start, thread, step, _text(name))
            for start, thread, step, name in _RANGE.iter_unpack(self.memory[:_SHARED_AT])
        )
        return last if last.start else None, [entry for entry in others if entry.start]
