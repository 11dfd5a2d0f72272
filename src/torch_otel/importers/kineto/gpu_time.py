"""Shares out the device's time among a trace's steps, so that no moment is counted twice."""

import bisect
import collections
import heapq
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch_otel_exporters.records import Attributes, SpanEvent

from ... import schema
from ...adapters.calls.ranges import operation_name
from .folding import is_collective
from .idle_causes import Cause, IdleCauses, ancestors
from .kineto_reader import WORK, KinetoEvent, Trace
from .kineto_tree import is_region

_MOST_OF_A_KIND = 10
_MAX_NAME = 200
Window = tuple[int, int]


class Summary(NamedTuple):
    attributes: Attributes
    events: list[SpanEvent]


class _Busy:
    """The stretches in which at least one of some sorted events ran."""

    def __init__(self, work: Iterable[KinetoEvent]) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.openers: list[KinetoEvent] = []
        for event in work:
            if not self.ends or event.start > self.ends[-1]:
                self.starts.append(event.start)
                self.ends.append(event.end)
                self.openers.append(event)
            elif event.end > self.ends[-1]:
                self.ends[-1] = event.end

    def gaps(self, start: int, end: int) -> Iterator[tuple[int, int, KinetoEvent | None]]:
        """Each with the work that ends it; with None before the first work and after the last."""
        index = bisect.bisect_right(self.ends, start)
        while start < end:
            is_last = index == len(self.starts)
            until = end if is_last else min(self.starts[index], end)
            if until > start:
                yield start, until, None if is_last or not index else self.openers[index]
            start, index = end if is_last else self.ends[index], index + 1

    def idle(self, start: int, end: int) -> int:
        return sum(until - since for since, until, _ in self.gaps(start, end))


class _Tally(dict[Any, list[int]]):
    """The total, the count and the longest of some durations, by key."""

    def add(self, key: Hashable, time: int, count: int = 1, longest: int = 0) -> None:
        entry = self.get(key) or self.setdefault(key, [0, 0, 0])
        entry[:] = entry[0] + time, entry[1] + count, max(entry[2], longest or time)

    def largest(self) -> list[Any]:
        return heapq.nlargest(_MOST_OF_A_KIND, self, key=self.__getitem__)

    def event(self, name: str, time: int, key: Hashable, facts: Attributes) -> SpanEvent:
        total, count, longest = self[key]
        facts = {name: value for name, value in facts.items() if value is not None}
        facts |= {schema.EVENT_SECONDS: total / 1e9, schema.EVENT_LONGEST: longest / 1e9}
        return SpanEvent(name, time, facts | {schema.EVENT_COUNT: count})


def _work_of(events: list[KinetoEvent]) -> list[KinetoEvent]:
    return [event for event in events if event.role == WORK]


def _extent(events: list[KinetoEvent]) -> Window:
    return events[0].start, max(event.end for event in events)


class GpuTime:
    """A step's window runs from its start, or the end of the window before, to its last event.

    What lies between the windows goes to the events outside steps.
    """

    def __init__(
        self,
        trace: Trace,
        causes: IdleCauses,
        steps: list[list[KinetoEvent]],
        outside: list[KinetoEvent] | None,
    ) -> None:
        self._base, self._causes = trace.base, causes
        work = _work_of(trace.events)
        self._communication = [event for event in work if is_collective(event)]
        self._busy = _Busy(work)
        self._computing = _Busy(event for event in work if not is_collective(event))
        self._windows: dict[int, list[Window]] = collections.defaultdict(list)
        if not work:
            return
        start, end = _extent(work)
        if outside and _work_of(outside):
            start, end = min(start, outside[0].start), max(end, _extent(outside)[1])
        reached = min(start, trace.events[0].start)
        for events in sorted(filter(_work_of, steps), key=lambda events: _extent(events)[1]):
            since, until = max(reached, events[0].start), _extent(events)[1]
            if outside and max(start, reached) < since:
                self._windows[id(outside)].append((max(start, reached), since))
            self._windows[id(events)].append((since, until))
            reached = until
        if outside and max(start, reached) < end:
            self._windows[id(outside)].append((max(start, reached), end))

    def summary(self, events: list[KinetoEvent]) -> Summary | None:
        """`events` must be the very list that the constructor was given, for a step or outside."""
        windows, time = self._windows.get(id(events)), self._base + events[0].start
        if not windows:
            return None
        idle = sum(self._busy.idle(*window) for window in windows)
        exposed = sum(self._computing.idle(*window) for window in windows) - idle
        attributes = {
            schema.GPU_BUSY: (sum(end - start for start, end in windows) - idle) / 1e9,
            schema.GPU_IDLE: idle / 1e9,
            schema.GPU_EXPOSED: exposed / 1e9,
        }
        found = [*self._idle_events(windows, time), *_kernel_events(events, time)]
        return Summary(attributes, found + (self._exposed_events(windows, time) if exposed else []))

    def _idle_events(self, windows: list[Window], time: int) -> Iterator[SpanEvent]:
        tally = _Tally()
        for window in windows:
            for gap in self._busy.gaps(*window):
                for cause, nanoseconds in self._causes.explain(*gap):
                    tally.add(cause, nanoseconds)
        for cause in tally.keys() - tally.largest():  # each kind's total stays exact
            tally.add(Cause(cause.kind), *tally.pop(cause))
        keys = (schema.IDLE_CAUSE, schema.IDLE_ACTIVITY, schema.IDLE_LOCATION)
        for cause in sorted(tally, key=tally.__getitem__, reverse=True):
            yield tally.event(schema.IDLE_EVENT, time, cause, dict(zip(keys, cause, strict=True)))

    def _exposed_events(self, windows: list[Window], time: int) -> list[SpanEvent]:
        tally = _Tally()
        for reached, end in windows:
            for event in self._communication:
                if event.start >= end:
                    break
                if event.end > reached:
                    since, reached = max(reached, event.start), min(event.end, end)
                    if exposed := self._computing.idle(since, reached):
                        said = event.args and event.args.collective
                        tally.add(
                            operation_name(str(said)) if said else _short(event.name), exposed
                        )
        name = schema.COMMUNICATION_EVENT
        return [tally.event(name, time, key, {schema.KERNEL_NAME: key}) for key in tally.largest()]


def _short(kernel: str) -> str:
    return kernel.removeprefix("void ")[:_MAX_NAME]


def _operator(kernel: KinetoEvent) -> str | None:
    around = (e for e in ancestors(kernel) if e.category == "cpu_op" and not is_region(e))
    return next((event.name for event in around if event.name != kernel.name), None)


def _kernel_events(events: list[KinetoEvent], time: int) -> Iterator[SpanEvent]:
    """A kernel that has several callers is tied to the one with the most of its time."""
    tally, runs = _Tally(), collections.defaultdict(list)
    for event in _work_of(events):
        if not is_collective(event):
            tally.add(event.name, event.end - event.start)
            runs[event.name].append(event)
    for name in tally.largest():
        callers = collections.Counter[Any]()
        for event in runs[name]:
            callers[_operator(event), event.code] += event.end - event.start
        operator, code = max(callers, key=callers.__getitem__)
        facts = {
            schema.KERNEL_NAME: _short(name),
            schema.KERNEL_OPERATOR: operator,
            schema.COMPILE_ID: code and code.compile_id,
            schema.FX_KEYS: [code.graph_key] if code and code.graph_key else None,
        }
        yield tally.event(schema.KERNEL_EVENT, time, name, facts)
