"""Listens to all that the courier writes, and decides when a summary or a finding is sent."""

import time
from collections.abc import Callable, Iterator, Sequence

from torch_otel_exporters.courier.writer import Occasion
from torch_otel_exporters.records import Attributes, LogRecord, Points, SpanRecord, random_id

from ... import safety, schema
from ...core.steps.sampling import Allowance
from .. import summary_format
from ..process_reader import KEPT
from ..step_series import MOST_LOOKED_INTO
from . import stall_spans
from .own_findings import OwnFindings
from .summarizer import Summarizer

_FIRST_INTERVAL, _USUAL_INTERVAL, _LARGE_JOB = 5.0, 30.0, 64  # seconds, seconds and ranks
_BYTES_A_SECOND, _BYTES_AROUND_A_SUMMARY = 700, 900
_EARLY_A_SECOND, _EARLY_AT_ONCE = 0.1, 6  # for flushes and stalls
_TRACE_BYTES = 2 << 20  # Tempo allows a trace 5 MB
Send = Callable[[Attributes, Sequence[SpanRecord]], None]


class _ProcessReporter:
    """Of the job, or of one of its workers."""

    def __init__(self, resource: Attributes, now: int) -> None:
        self.summarizer, self.findings = Summarizer(resource), OwnFindings()
        self.has_urgent_news = self.is_stalled = False
        self._writer, self._number = f"{random_id(8):016x}", 0
        self._began = self._sent_at = now
        self._interval = _FIRST_INTERVAL
        self._early = Allowance(_EARLY_A_SECOND, _EARLY_AT_ONCE)
        self._trace = self._trace_began = self._trace_bytes = 0
        self._marked: object = None

    def is_due(self, occasion: Occasion, now: int) -> bool:
        if not self.summarizer.has_done_something:
            return False
        if occasion is Occasion.END or abs(now - self._sent_at) >= self._interval * 1e9:
            return True
        is_early = (occasion is Occasion.FLUSH or self.has_urgent_news) and self._early.has_some(
            now
        )
        self._early.spend(is_early)
        return is_early

    def spans(self, occasion: Occasion, now: int) -> Iterator[SpanRecord]:
        summary = self.summarizer.take(now, occasion is Occasion.END)
        packed, resource = summary_format.pack(summary), summary.resource
        identity = {key: resource[key] for key in schema.ON_SPANS if key in resource}
        for attributes in summary_format.to_attributes(packed, self._writer, self._number):
            if (
                self._trace_bytes > _TRACE_BYTES
                or now - self._trace_began > summary_format.LONGEST_TRACE * 1e9
            ):
                self._trace, self._trace_began, self._trace_bytes = random_id(16), now, 0
            self._trace_bytes += sum(map(len, attributes.values())) + _BYTES_AROUND_A_SUMMARY
            if self._marked != (state := (self._trace, identity, summary.is_last)):
                self._marked = state
                is_listed = (resource.get(schema.RANK) or 0) < MOST_LOOKED_INTO
                facts = identity | ({schema.RUN_LISTED: "yes"} if is_listed else {})
                yield SpanRecord(self._trace ^ 1, random_id(8), 0, schema.RUN, now, now, facts)
            facts = identity | attributes
            yield SpanRecord(self._trace, random_id(8), 0, schema.SUMMARY, now, now, facts)
        self._number, self._sent_at, self.has_urgent_news = self._number + 1, now, False
        self._interval = self._next_interval(now, len(packed))
        self.findings.add(packed)
        is_settled = occasion is not Occasion.ROUTINE
        yield from safety.shielded(self.findings.take)(summary, is_settled) or ()

    def _next_interval(self, now: int, size: int) -> float:
        """Short while the job is young, unless that would take too many bytes a second."""
        longest = summary_format.LONGEST_INTERVAL
        is_large = self.summarizer.resource.get(schema.WORLD_SIZE, 0) > _LARGE_JOB
        by_age = min((now - self._began) / 5e9, longest if is_large else _USUAL_INTERVAL)
        by_size = (size + _BYTES_AROUND_A_SUMMARY) / _BYTES_A_SECOND
        return min(max(_FIRST_INTERVAL, by_age, by_size), longest)


class Reporter:
    """The `Listener` of a courier's writer. An error in it must not stop the delivery of spans."""

    def __init__(self, send: Send, clock: Callable[[], int] = time.time_ns) -> None:
        self._send, self._clock = send, clock
        self._processes: dict[object, _ProcessReporter] = {}

    def _of(self, resource: Attributes) -> _ProcessReporter:
        key = resource.get(schema.PID)
        if key not in self._processes:
            self._processes[key] = _ProcessReporter(resource, self._clock())
        self._processes[key].summarizer.resource = resource
        return self._processes[key]

    @safety.shielded
    def add_spans(self, resource: Attributes, spans: Sequence[SpanRecord]) -> None:
        """A job may start thousands of workers, and few of them do what a report tells of."""
        kinds = (span.name.partition(" ")[0] for span in spans)
        if resource.get(schema.PID) in self._processes or not KEPT.isdisjoint(kinds):
            self._of(resource).summarizer.add_spans(spans)

    @safety.shielded
    def add_logs(self, resource: Attributes, logs: Sequence[LogRecord]) -> None:
        process = self._of(resource)
        process.summarizer.add_logs(logs)
        for record in logs:
            if stall_spans.seconds_stalled(record):
                process.has_urgent_news = process.is_stalled = True
            elif record.attributes.get(schema.STALL_ACTIVITY) == "over" and process.is_stalled:
                process.has_urgent_news, process.is_stalled = True, False
        stalls = (
            stall_spans.span_for(log, resource, process.summarizer.has_stepped) for log in logs
        )
        self._send(resource, list(filter(None, stalls)))

    @safety.shielded
    def set_totals(self, resource: Attributes, points: Points, start: int) -> None:
        self._of(resource).summarizer.set_totals(points, start, self._clock())

    @safety.shielded
    def report(self, occasion: Occasion) -> None:
        now = self._clock()
        for process in self._processes.values():
            if process.is_due(occasion, now):
                self._send(process.summarizer.resource, list(process.spans(occasion, now)))

    @safety.shielded
    def forget(self, resource: Attributes) -> None:
        process, now = self._processes.pop(resource.get(schema.PID), None), self._clock()
        if process and process.is_due(Occasion.END, now):
            self._send(resource, list(process.spans(Occasion.END, now)))
