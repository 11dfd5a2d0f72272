"""Notices that the job has stopped making progress, and finds out what it is in."""

import contextlib
import time
from typing import Any

import msgspec

from torch_otel_exporters.records import Attributes, SpanRecord

from .. import schema
from ..adapters.calls.ranges import WAITING_BACKENDS
from ..core.steps.open_work import OpenWork
from ..core.steps.sampling import Allowance
from .stacks import Frame, Stacks, read_stacks, stack_attributes

_LEAST_STALL, _TYPICAL_STEPS = 3.0, 3
_SPIES_A_SECOND, _SPIES_AT_ONCE = 1 / 10, 20


class _Note(msgspec.Struct):
    """What adapters/stall_notes.py wrote."""

    progress: int = -1
    collectives: dict[str, Any] = {}
    stacks: Stacks = {}


class Stalls:
    """Call `look` at each inspection. A stall is told at 3, 6, 12 and 24 s, and then less often."""

    def __init__(self, open_work: OpenWork, pid: int) -> None:
        self.activity = ""  # as last told; empty while the job makes progress
        self.moved_at = time.monotonic_ns()
        self._open_work, self._pid = open_work, pid
        self._status = open_work.status()
        self._told_at = 0.0
        self._spies = Allowance(_SPIES_A_SECOND, _SPIES_AT_ONCE)
        self._spied: tuple[Stacks, str] | None = None

    @property
    def usual_limit(self) -> float:
        return max(_LEAST_STALL, _TYPICAL_STEPS * self._status.typical / 1e9)

    def _seconds_since(self, time_ns: int) -> float:
        return (time.monotonic_ns() - time_ns) / 1e9

    @property
    def _is_busy(self) -> bool:
        """The job looks once a second, and an operator may take as long as a step."""
        busy_at = self._status.busy_at
        return busy_at > self.moved_at and self._seconds_since(busy_at) < self.usual_limit + 1

    def look(self) -> bool:
        """True if a stall that was told is over."""
        earlier, self._status, self._spied = self._status, self._open_work.status(), None
        if self._status.progress == earlier.progress:
            return False
        was_told, self.activity = bool(self.activity), ""
        self.moved_at, self._told_at = time.monotonic_ns(), 0.0
        return was_told

    def news(self, running: list[SpanRecord]) -> Attributes:
        """Empty unless there is a stall, and it is time to tell of it."""
        note = self._note()
        activity = self._activity(running, note.collectives.get(schema.IN_FLIGHT, []))
        since = self.moved_at if activity == "busy" else max(self.moved_at, self._status.busy_at)
        seconds = self._seconds_since(since)
        due = max(self.usual_limit, self._told_at * (2 if self._told_at < 20 else 4))
        if seconds < due and self.activity in ("", activity):
            return {}
        self.activity, self._told_at = activity, seconds
        facts = {schema.STALL_ACTIVITY: activity, schema.STALLED_FOR: round(seconds, 3)}
        return facts | note.collectives

    def _activity(self, running: list[SpanRecord], in_flight: list[str]) -> str:
        if self._status.pause == "compile":
            return "compile"
        if self._is_busy and not self._status.pause:
            return "busy"
        waits = [
            span.attributes.get(schema.COLLECTIVE)
            for span in running
            if span.attributes.get(schema.COLLECTIVE_BACKEND) in WAITING_BACKENDS
        ]
        if self._waits_for_work(waits or [call.split()[1] for call in in_flight]):
            return "idle"
        if waits:
            return "collective"
        is_fetching = any(
            span.attributes.get(schema.RANGE_KIND) == "dataloader" for span in running
        )
        return self._status.pause or ("input" if is_fetching else "other")

    def _waits_for_work(self, operations: list[Any]) -> bool:
        """As the ranks of a sharded server do between requests, which one of them hands out."""
        is_between_requests = not (self._status.trains or self._open_work.steps())
        return (
            is_between_requests and bool(operations) and set(operations) <= {*schema.HAND_OUT_WORK}
        )

    def _note(self) -> _Note:
        with contextlib.suppress(msgspec.DecodeError):  # there is none, or it is being written
            note = msgspec.json.decode(self._open_work.note(), type=_Note)
            if note.progress == self._status.progress:
                return note
        return _Note()

    def stack(self, thread: int | None) -> Attributes:
        """Of one of the job's threads; by default, its main thread."""
        if self._spied is None and self._spies.has_some(time.monotonic_ns()):
            self._spies.spend(1)
            self._spied = read_stacks(self._pid)
        stacks, problem = self._spied or ({}, "it has run too often")
        frames: list[Frame] | None = stacks.get(thread or self._pid)
        source = "py-spy"
        if not frames:
            frames = self._note().stacks.get(thread or self._pid)
            source = "in-process" if frames else "none"
            source += f", as py-spy failed: {problem or 'it did not find the thread'}"
        return {schema.STACK_SOURCE: source} | (stack_attributes(frames) if frames else {})
