"""Notices that the job has stopped making progress, and finds out what it is in."""

import contextlib
import time
from typing import Any

import msgspec

from torch_otel_exporters.records import Attributes, Points, SpanRecord

from .. import schema
from .._torch import stack_marks
from ..adapters.calls.ranges import WAITING_BACKENDS, is_waiting_collective, range_attributes
from ..core.stack_text import Frame, stack_attributes
from ..core.steps.open_work import OpenWork
from ..core.steps.sampling import Allowance
from . import collective_calls
from .samples.sites import site_of
from .stacks import Stacks, digest, read_stacks

_LEAST_STALL, _TYPICAL_STEPS = 3.0, 3
_SPIES_A_SECOND, _SPIES_AT_ONCE = 1 / 10, 20


class _Note(msgspec.Struct):
    """What adapters/stall_notes.py wrote."""

    progress: int = -1
    collectives: dict[str, Any] = {}
    waits: bool | None = None  # this and the next are as in `flight_recorder.Outline`
    records_batches: bool = True
    has_graphs: bool = False
    sees_ranges: bool = False
    only_awaits: bool = False  # the open steps are tasks of an event loop that is idle
    stacks: Stacks = {}


class Stalls:
    """Call `look` at each inspection. A stall is told at 3, 6, 12 and 24 s, and then less often."""

    def __init__(self, open_work: OpenWork, pid: int) -> None:
        self.activity = ""  # as last told; empty while the job makes progress
        self.moved_at = time.monotonic_ns()
        self._open_work, self._pid = open_work, pid
        self._status = open_work.status()
        self._told_at, self._told_facts, self._frames = 0.0, dict[str, Any](), list[Frame]()
        self._collectives, self._steps_at_collective = 0, 0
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
        last, _ = self._open_work.ranges()
        if last and last.step != self._collectives:
            self._collectives, self._steps_at_collective = last.step, self._status.steps_begun
        was_told, self.activity = bool(self.activity), ""
        self.moved_at, self._told_at, self._frames = time.monotonic_ns(), 0.0, []
        return was_told

    def news(self, running: list[SpanRecord]) -> Attributes:
        """Empty unless there is a stall, and it is time to tell of it."""
        note, status = self._note(), self._status
        if note.only_awaits and not (status.is_rank or self.activity):
            return {}  # the loop's stack says nothing, and the job tells of each stuck request
        activity = self._activity(running, note)
        since = self.moved_at if activity == "busy" else max(self.moved_at, status.busy_at)
        seconds = self._seconds_since(since)
        due = max(self.usual_limit, self._told_at * (2 if self._told_at < 20 else 4))
        if seconds < due and (not self.activity or self._facts(activity, note) == self._told_facts):
            return {}
        self._frames, _ = self._frames_of(next((s.thread for s in self._open_work.steps()), None))
        self.activity, self._told_at = self._activity(running, note), seconds
        self._told_facts = self._facts(self.activity, note)
        return self._told_facts | {schema.STALLED_FOR: round(seconds, 3)}

    def _facts(self, activity: str, note: _Note) -> Attributes:
        is_of_note = self._status.stream and activity not in ("busy", "compile")
        stream = {schema.STALL_STREAM: self._status.stream} if is_of_note else {}
        return {schema.STALL_ACTIVITY: activity, **stream, **note.collectives}

    def gauges(self, is_in_a_step: bool, world_size: int) -> Points:
        """What the alerts need to tell the rank that is stuck from those that wait for it."""
        if not self.activity:
            return {}
        outside = {"other": "between_steps", "unclear": "unclear_between_steps"}
        activity = self.activity if is_in_a_step else outside.get(self.activity, self.activity)
        points: Points = {(schema.STALLED, ((schema.STALL_ACTIVITY, activity),)): 1}
        if not self._status.is_rank:
            return points
        points[schema.STALLED_RANKS, ()] = world_size
        points[schema.STALLED_STACK, ()] = digest(self._frames)
        last, _ = self._open_work.ranges()
        if last and not collective_calls.is_point_to_point(last.name):
            points[schema.STALLED_AFTER, ()] = last.step
        for group, number in collective_calls.passed(self._told_facts).items():
            points[schema.STALLED_PAST, ((schema.COLLECTIVE_GROUP, group),)] = number
        if call := collective_calls.awaited_by_all(collective_calls.in_flight(self._told_facts)):
            points[schema.STALLED_ON, ((schema.COLLECTIVE_GROUP, call.group),)] = call.number
        return points

    def _activity(self, running: list[SpanRecord], note: _Note) -> str:
        status = self._status
        if status.pause == "compile":
            return "compile"
        if self._is_busy and not status.pause:
            return "busy"
        on_host = [
            span.attributes.get(schema.COLLECTIVE)
            for span in running
            if span.attributes.get(schema.COLLECTIVE_BACKEND) in WAITING_BACKENDS
        ]
        if on_host:
            return "idle" if self._waits_for_work(on_host) else "collective"
        is_fetching = any(s.attributes.get(schema.RANGE_KIND) == "dataloader" for s in running)
        activity = self._wait_for_peers(note) if status.is_rank else "other"
        # A save or a fetch may itself be held up by a peer, and is then a wait like any other.
        if (is_fetching or status.pause) and activity not in ("collective", "device"):
            return status.pause or "input"
        last, _ = self._open_work.ranges()
        calls = [call.operation for call in collective_calls.in_flight(note.collectives)]
        operations = calls or [
            range_attributes(last.name).get(schema.COLLECTIVE, "") if last else ""
        ]
        return "idle" if activity != "other" and self._waits_for_work(operations) else activity

    def _wait_for_peers(self, note: _Note) -> str:
        """`other` only if the rank is known not to wait. NCCL's ranges end at the enqueue."""
        has_entries, stream = schema.IN_FLIGHT in note.collectives, self._status.stream
        waits = bool(note.collectives[schema.IN_FLIGHT]) if has_entries else note.waits
        if waits or (self._frames and stack_marks.waits_for_peers(self._frames[0].file)):
            return "collective"
        last, _ = self._open_work.ranges()
        if last and is_waiting_collective(last.name) and not (stream or note.has_graphs):
            return "other"
        if last is None and note.sees_ranges:  # it has never called a collective
            return "other"
        # A replayed graph leaves no record, and neither does a library's own kind of collective.
        has_gone_quiet = last and self._status.steps_begun > self._steps_at_collective + 2
        is_in_a_batch = last and collective_calls.is_point_to_point(last.name)
        if waits is False and not (
            note.has_graphs or has_gone_quiet or (is_in_a_batch and not note.records_batches)
        ):
            return "other"
        site = site_of(tuple(reversed(self._frames)), False)
        is_in_a_sync = site and (site.waits_for_device or site.call.endswith((".to", ".cuda")))
        if stream == "idle":
            return "unclear" if is_in_a_sync else "other"  # a sync may be for another stream
        return "device" if stream == "busy" or is_in_a_sync else "unclear"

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

    def _frames_of(self, thread: int | None) -> tuple[list[Frame], str]:
        """Innermost first, and where they came from."""
        if self._spied is None and self._spies.has_some(time.monotonic_ns()):
            self._spies.spend(1)
            self._spied = read_stacks(self._pid)
        stacks, problem = self._spied or ({}, "it has run too often")
        if frames := stacks.get(thread or self._pid):
            return frames, "py-spy"
        frames = self._note().stacks.get(thread or self._pid, [])
        why = problem or "it did not find the thread"
        return frames, f"{'in-process' if frames else 'none'}, as py-spy failed: {why}"

    def stack(self, thread: int | None) -> Attributes:
        """Of one of the job's threads; by default, its main thread."""
        frames, source = self._frames_of(thread)
        return {schema.STACK_SOURCE: source} | (stack_attributes(frames) if frames else {})
