"""Runs in the courier, and says what the job is in the middle of."""

import hashlib
from typing import Any

from torch_otel_exporters.courier.batcher import JobFacts, Observations
from torch_otel_exporters.records import Attributes, LogRecord, Points, SpanRecord, random_id

from .. import schema
from ..adapters.calls.ranges import range_attributes
from ..core.steps import span_log
from ..core.steps.open_work import Fate, OpenRange, OpenStep, OpenWork
from ..core.tracing import clock
from .gpu_health import GpuHealth
from .memory import MemoryObserver
from .samples.observer import SampleObserver
from .stalls import Stalls

LONG = 3.0
_TELL_OPEN_AFTER = 1.0  # with two inspections a second, it has gone out by 2 s
_REMINDER_FACTOR = 4


def _is(span: SpanRecord, name: str) -> bool:
    return span.name.partition(" ")[0] == name


class JobWatcher:
    """Joins the spans that the job announced with its open work, and logs those that run long."""

    def __init__(self, descriptor: int, pid: int) -> None:
        self._open_work = OpenWork(descriptor)
        self._next_report: dict[int, float] = {}
        self._gauges: Points = {(schema.COMPILES_ACTIVE, ()): 0}
        self._stalls = Stalls(self._open_work, pid)
        self._findings: dict[int, Attributes] = {}  # by span id: its latest stack, and its stall
        self._stalled_steps: set[int] = set()
        self._told_as_open: set[int] = set()
        self._is_a_server = self._was_stopped = False
        self._trace_between_steps = random_id(16)
        self._samples = SampleObserver(pid, self._open_work)
        self._memory = MemoryObserver(pid, self._open_work)
        self._gpu, self._resource = GpuHealth(), dict[str, Any]()

    def hear(self, logs: list[LogRecord]) -> None:
        for record in logs:
            self._samples.hear(record)
            self._memory.hear(record)
            self._is_a_server |= schema.ROUTES in record.attributes

    def would_add_to(self, span: SpanRecord) -> bool:
        return self._samples.would_add_to(span)

    def observations(self, held: list[SpanRecord], job: JobFacts, at_once: bool) -> Observations:
        completed, logs, points = self._samples.observations(held, job, at_once)
        self._resource = job.resource
        # After a graceful shutdown, uvicorn lets the signal that asked for it end the process.
        self._was_stopped = self._is_a_server and job.fatal_signal in ("SIGTERM", "SIGINT", "")
        logs += self._gpu.observations(job)
        if job.fatal_signal == "SIGKILL" and self._memory.has_new_kills():
            self._open_work.show_fate(Fate.MUST_END_IN_ORDER)  # even if it has taken no step
        elif not (job.totals or self._open_work.status().steps_begun):  # it has done nothing yet
            return Observations(completed, logs, points)
        memory_logs, memory_points = self._memory.observations(at_once)
        return Observations(completed, logs + memory_logs, points | memory_points)

    def running(self, spans: list[SpanRecord]) -> list[SpanRecord]:
        clock.follow_wall_clock()
        known = {span.span_id: span for span in spans if not span.end}
        steps = {
            step.token: known.get(step.span_id) or _step(step) for step in self._open_work.steps()
        }
        last, ranges = self._open_work.ranges()
        known.update((step.span_id, step) for step in steps.values())
        if not steps and self._open_work.status().is_rank:
            between = self._between_steps()
            known[between.span_id] = between
        for entry in ranges:
            span = _range(entry, steps.get(entry.step))
            known[span.span_id] = span
        context = (
            {schema.LAST_COLLECTIVE: last.name, schema.COLLECTIVE_COUNT: last.step} if last else {}
        )
        running = list(known.values())
        return [
            span._replace(
                attributes={
                    **span.attributes,
                    **context,
                    **_current_step(span, running),
                    **self._findings.get(span.span_id, {}),
                }
            )
            for span in running
        ]

    def left_behind(self, spans: list[SpanRecord]) -> list[SpanRecord]:
        running, fate = self.running(spans), self._open_work.status().fate
        if fate is Fate.LEAVES_ON_PURPOSE:  # only the program's own blocks were cut short
            ours = [s for s in running if s.attributes.get(schema.STEP_SOURCE) == "optimizer"]
            parents = {span.parent_id for span in running}
            running = [s for s in running if s.name != schema.OUTSIDE_STEPS]
            running = [s for s in running if s not in ours or s.span_id in parents]
        elif fate is Fate.MUST_END_IN_ORDER and not (running or self._was_stopped):
            running = [self._between_steps()]
        running = [span._replace(attributes=span.attributes | self._gpu.facts) for span in running]
        return running + [span for span in spans if span.end] + self._unjudged()

    def _unjudged(self) -> list[SpanRecord]:
        """The user's spans that were waiting for their step's verdict, and those steps."""
        entries, found = self._open_work.span_log.read(), {}
        traces = {step.token: step.trace_id for step in self._open_work.steps()}
        for _, token, start, end, *rest in (e for e in entries if e[0] == span_log.STEP_LEFT):
            step = _step(self._open_work.step(start, token, *rest))
            found[token], traces[token] = step._replace(start=start, end=end), step.trace_id
        for _, token, span_id, *rest in (e for e in entries if e[0] == span_log.SPAN):
            if token in traces:
                found[span_id] = SpanRecord(traces[token], span_id, *rest)
        return list(found.values())

    def _between_steps(self) -> SpanRecord:
        """Peers wait for a rank whether or not it is in a step, so this stands in for one."""
        since = self._stalls.moved_at
        trace_id = self._trace_between_steps ^ since
        return SpanRecord(trace_id, since, 0, schema.OUTSIDE_STEPS, since + clock.offset, 0, {})

    def open_work(self, spans: list[SpanRecord], now: int) -> list[LogRecord] | None:
        """A scheduler may kill us in the same instant as the job, so this cannot wait for that."""
        aged = [s for s in spans if _is_watched(s) and now - s.start >= _TELL_OPEN_AFTER * 1e9]
        earlier, self._told_as_open = self._told_as_open, {span.span_id for span in aged}
        if earlier == self._told_as_open:
            return None
        named = (s._replace(attributes={**s.attributes, schema.OPEN_SPAN: s.name}) for s in aged)
        return [
            _still_running(s, (now - s.start) / 1e9, now)._replace(is_warning=False) for s in named
        ]

    def inspect(self, spans: list[SpanRecord], now: int) -> tuple[list[LogRecord], Points]:
        stalls, logs, due = self._stalls, [], {}
        steps = self._open_work.steps()
        threads = {step.span_id: step.thread for step in steps}
        has_moved_on = stalls.look() or bool(
            self._stalled_steps and not self._stalled_steps & threads.keys()
        )
        if has_moved_on:
            stalls.activity, self._stalled_steps, self._findings = "", set(), {}
            over = {schema.STALL_ACTIVITY: "over"}
            logs.append(LogRecord(now, "the stall is over", over, is_warning=False))
        holders = {
            s.span_id for s in spans if _is(s, schema.STEP) or s.name == schema.OUTSIDE_STEPS
        }
        stall = stalls.news(spans) if holders else {}
        self._findings = {key: facts for key, facts in self._findings.items() if key in holders}
        for span in spans:
            age, key = (now - span.start) / 1e9, span.span_id
            is_due = False
            if age >= LONG and _is_watched(span):
                due[key] = self._next_report.get(key, 0.0)
                if is_due := age >= due[key]:
                    due[key] = age * _REMINDER_FACTOR
            if key in holders and (stall or (is_due and age >= stalls.usual_limit)):
                facts = {**self._findings.get(key, {}), **stalls.stack(threads.get(key)), **stall}
                facts |= self._gpu.facts
                self._findings[key], span = facts, span._replace(attributes=span.attributes | facts)
                self._stalled_steps |= {key} & threads.keys() if stall else set()
                is_due = True
            if is_due:
                logs.append(_still_running(span, age, now))
        self._next_report = due
        long_compiles = sum(_is(span, schema.COMPILE) for span in spans if span.span_id in due)
        of_stall = stalls.gauges(bool(steps), self._resource.get(schema.WORLD_SIZE, 0))
        return logs, self._changed_gauges(long_compiles, of_stall if spans else {})

    def _changed_gauges(self, long_compiles: int, of_stall: Points) -> Points:
        gauges = dict.fromkeys(self._gauges, 0) | {(schema.COMPILES_ACTIVE, ()): long_compiles}
        gauges |= of_stall
        changed = {key: value for key, value in gauges.items() if value != self._gauges.get(key)}
        self._gauges = gauges
        return changed


def _is_watched(span: SpanRecord) -> bool:
    return (
        _is(span, schema.COMPILE) or _is(span, schema.STEP) or schema.COLLECTIVE in span.attributes
    )


def _step(step: OpenStep) -> SpanRecord:
    attributes = {
        schema.STEP_NUMBER: step.number,
        schema.STEP_EPOCH: step.epoch,
        schema.STEP_SOURCE: step.source,
    }
    return SpanRecord(
        step.trace_id,
        step.span_id,
        step.parent_id,
        step.name,
        step.start + clock.offset,
        0,
        attributes,
    )


def _range(entry: OpenRange, step: SpanRecord | None) -> SpanRecord:
    # Derived ids let a log record now, and an interrupted span later, name the same span.
    digest = int.from_bytes(hashlib.blake2b(repr(entry).encode(), digest_size=16).digest(), "big")
    trace_id, parent_id = (step.trace_id, step.span_id) if step else (digest, 0)
    attributes = {**range_attributes(entry.name), schema.THREAD: entry.thread}
    return SpanRecord(
        trace_id, digest >> 64, parent_id, entry.name, entry.start + clock.offset, 0, attributes
    )


def _current_step(span: SpanRecord, running: list[SpanRecord]) -> dict[str, str]:
    if not _is(span, schema.COMPILE):
        return {}
    inner = span
    while children := [other for other in running if other.parent_id == inner.span_id]:
        inner = max(children, key=lambda child: child.start)
    return {} if inner is span else {schema.CURRENT_STEP: inner.name}


def _still_running(span: SpanRecord, age: float, now: int) -> LogRecord:
    attributes = {**span.attributes, schema.RUNNING_FOR: round(age, 3)}
    subject = span.name
    if _is(span, schema.STEP) and schema.STEP_NUMBER in attributes:
        subject = span.name.replace(schema.STEP, f"{schema.STEP} {attributes[schema.STEP_NUMBER]}")
    body = f"{subject} is still running after {age:.0f} s"
    if schema.CURRENT_STEP in attributes:
        body += f", now in {attributes[schema.CURRENT_STEP]}"
    if schema.STALL_LOCATION in attributes:
        body += f", at {attributes[schema.STALL_LOCATION]}"
    # A range gets its real id only when it ends, so its record points at its step.
    is_range = schema.RANGE_KIND in attributes and span.parent_id
    return LogRecord(
        now, body, attributes, span.trace_id, span.parent_id if is_range else span.span_id
    )
