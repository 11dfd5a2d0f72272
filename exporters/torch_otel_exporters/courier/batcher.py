"""Turns the frames that the courier reads into batches of spans and running totals."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .. import records
from ..children import is_alive
from ..journal import Frame, Kind
from ..records import (
    INTERRUPTED,
    LOGS,
    OPEN_SPAN,
    SIGNAL,
    STILL_OPEN,
    TRACES,
    Attributes,
    LogRecord,
    Points,
    SpanRecord,
)
from ..tasks import Tasks
from .writer import Writer

_BATCH_SIZE = 1000
_CLOCK_STEP_NS = 10**9  # a smaller change is the clock being adjusted gradually


class JobFacts(NamedTuple):
    resource: Attributes
    totals: Points
    has_ended: bool
    fatal_signal: str


class Observations(NamedTuple):
    """What a watcher has found out by itself."""

    completed: list[SpanRecord]  # those of the held spans that can go now
    logs: list[LogRecord]  # warnings go everywhere, and the others to the run folder alone
    points: Points  # to add to the totals


class Watcher(Protocol):
    """Knows more about the job than its messages say. It runs in the courier."""

    def running(self, spans: list[SpanRecord]) -> list[SpanRecord]:
        """Every span that is running now, given those that the job announced."""

    def left_behind(self, spans: list[SpanRecord]) -> list[SpanRecord]:
        """The same once the job has ended, with any spans that it had ended but not handed over."""

    def open_work(self, spans: list[SpanRecord], now: int) -> list[LogRecord] | None:
        """A record for each span that should be known if we are killed too. None if no news."""

    def inspect(self, spans: list[SpanRecord], now: int) -> tuple[list[LogRecord], Points]:
        """Log records and changed gauges to send at once about running spans."""

    def hear(self, logs: list[LogRecord]) -> None:
        """The job has written these for its run folder."""

    def would_add_to(self, span: SpanRecord) -> bool:
        """Whether this important span should be held, and given to `observations`."""

    def observations(self, held: list[SpanRecord], job: JobFacts, at_once: bool) -> Observations:
        """What it has seen since the last call. With `at_once`, no span may be held any longer."""


@dataclass
class _Process:
    """What is known of the job, or of one of its workers."""

    resource: Attributes | None = None  # None for a worker that shares the job's
    open: dict[int, SpanRecord] = field(default_factory=dict)
    routine: list[SpanRecord] = field(default_factory=list)
    important: list[SpanRecord] = field(default_factory=list)
    held: list[SpanRecord] = field(default_factory=list)  # for the watcher to complete


class Batcher:
    """All that the courier knows of a job and its workers: spans, totals and tasks.

    It holds the spans that are open, and ends them as interrupted when their process has gone.
    """

    def __init__(
        self, writer: Writer, owner: int, resource: Attributes, watcher: Watcher | None
    ) -> None:
        self.writer = writer
        self.tasks = Tasks(is_in_job=False)
        self._owner, self._watcher = owner, watcher
        self._job = _Process(resource)
        self._processes = {owner: self._job}
        self._points: Points = {}
        self._watcher_gauges: Points = {}
        self._measured_by_job: set[object] = set()  # the keys of those points
        self._has_told_open_work = self._has_new_points = self._is_said_to_run = False
        self._if_exit_is_clean: list[SpanRecord] = []
        self._not_yet_spans: list[LogRecord] = []
        self._started = time.time_ns()
        self._clock_offset = time.time_ns() - time.monotonic_ns()

    def state(self) -> dict[str, Any]:
        """What a successor needs, once the batches have been shipped."""
        records.add_points(self._points, self.writer.take_losses())
        return {
            "started": self._started,
            "clock_offset": self._clock_offset,
            "points": self._points,
            "measured_by_job": self._measured_by_job,
            "sent_totals": self.writer.sent_totals,
            "tasks": self.tasks.repeatable(),
            "task_was_cut_short": self.tasks.has_printed,
            "processes": self._processes,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._started, self._clock_offset = state["started"], state["clock_offset"]
        self._points, self._processes = state["points"], state["processes"]
        self._measured_by_job = state["measured_by_job"]
        self._job, self.writer.sent_totals = self._processes[self._owner], state["sent_totals"]
        for command in state["tasks"]:
            self.tasks.add(command)
        if state["task_was_cut_short"]:
            self.writer.count_loss("task_failed", TRACES, 1)

    def follow_clock(self) -> None:
        """When the wall clock is stepped, move the starts of open spans so that their ages hold."""
        step = time.time_ns() - time.monotonic_ns() - self._clock_offset
        self._clock_offset += step
        if abs(step) > _CLOCK_STEP_NS:
            for process in self._processes.values():
                for span in list(process.open.values()):
                    process.open[span.span_id] = span._replace(start=span.start + step)

    def handle(self, frame: Frame) -> None:
        pid, kind, payload = frame
        process = self._processes.get(pid) or self._processes.setdefault(pid, _Process())
        if kind == Kind.OPEN:
            span = SpanRecord.unpack(payload)
            process.open[span.span_id] = span
        elif kind in (Kind.SPANS, Kind.IMPORTANT_SPANS):
            batch = process.routine if kind == Kind.SPANS else process.important
            watcher = self._watcher if kind != Kind.SPANS and process is self._job else None
            for span in map(SpanRecord.unpack, payload):
                process.open.pop(span.span_id, None)
                (process.held if watcher and watcher.would_add_to(span) else batch).append(span)
        elif kind == Kind.UNSAMPLED_SPAN:
            self.writer.put_spans(
                self._resource(process), [SpanRecord.unpack(payload)], True, False
            )
        elif kind == Kind.FORGET:
            for span_id in payload:
                process.open.pop(span_id, None)
        elif kind == Kind.RESOURCE:
            # Spans still in the batch gain what was learnt late, such as the rank.
            process.resource = payload
        elif kind == Kind.POINTS:
            points = records.unpack_points(payload)
            records.add_points(self._points, points)
            self._measured_by_job.update(key for key in points if key[0].name != records.DROPPED)
            self._has_new_points = True
        elif kind == Kind.FOLDER_LOGS:
            logs = list(map(LogRecord._make, payload))
            is_for_all = any(record.is_warning for record in logs)
            put = self.writer.put_logs if is_for_all else self.writer.keep_logs
            put(self._resource(process), logs)
            if self._watcher and process is self._job:
                self._watcher.hear(logs)
        elif kind == Kind.RUN_FOLDER:
            self.writer.move_run_folder(payload)
        elif kind == Kind.TASK:
            self.tasks.add(payload)
        elif kind == Kind.IF_EXIT_IS_CLEAN:
            self._if_exit_is_clean.append(SpanRecord.unpack(payload))

    def note_clean_exit(self) -> None:
        self._job.important += self._if_exit_is_clean

    def run_tasks(self) -> bool:
        """True if a task is producing spans right now."""
        failures = self.tasks.failures
        frames = self.tasks.poll()
        for frame in frames:
            self.handle(frame._replace(pid=self._owner))
        if self.tasks.failures > failures:
            self.writer.count_loss("task_failed", TRACES, 1)
        return bool(frames) or self.tasks.is_mid_frame()

    def is_full(self) -> bool:
        waiting = sum(len(p.routine) + len(p.important) for p in self._processes.values())
        return waiting >= _BATCH_SIZE

    def ship_spans(self) -> None:
        for process in self._processes.values():
            self.writer.put_spans(self._resource(process), process.important, important=True)
            self.writer.put_spans(self._resource(process), process.routine)
            process.routine, process.important = [], []

    def ship_points(self) -> None:
        """Send the totals. Call `state` first, which adds the latest losses to them."""
        if points := self._points | self._watcher_gauges:
            unsent = None
            if self.writer.config.app_sends_metrics:
                unsent = {k: value for k, value in points.items() if k not in self._measured_by_job}
            self.writer.put_points(self._resource(self._job), points, self._started, unsent)
        self._has_new_points = False

    def keep_latest_points(self) -> None:
        """A scheduler may kill us with the job, so the run folder always has the newest totals."""
        if self._has_new_points:
            self._has_new_points, points = False, self._points | self._watcher_gauges
            self.writer.keep_latest_points(self._resource(self._job), points, self._started)
        if self._points and not self._is_said_to_run:
            self._is_said_to_run = True
            self._keep_state(records.RUNNING)

    def note_end(self, job_has_closed: bool) -> None:
        """Only a record that a job has ended in order lets the lack of one mean something."""
        is_in_order = job_has_closed or self._if_exit_is_clean
        if self._is_said_to_run or self._points:
            self._keep_state(records.ENDED if is_in_order else records.CUT_SHORT)

    def _keep_state(self, state: str) -> None:
        facts = {records.PROCESS_STATE: state}
        record = LogRecord(time.time_ns(), f"process state: {state}", facts, is_warning=False)
        self.writer.keep_logs(self._resource(self._job), [record], important=True)

    def take_observations(self, at_once: bool = False, ending: str | None = None) -> None:
        """Once the job has ended, `ending` is the signal that killed it, or empty."""
        if self._watcher:
            job, resource = self._job, self._resource(self._job)
            facts = JobFacts(resource, self._points, ending is not None, ending or "")
            completed, logs, points = self._watcher.observations(job.held, facts, at_once)
            done = {span.span_id for span in completed}
            job.held = [span for span in job.held if span.span_id not in done]
            job.important += completed
            records.add_points(self._points, points)
            if warnings := [log for log in logs if log.is_warning]:
                self.writer.put_logs(resource, warnings)
            if others := [log for log in logs if not log.is_warning]:
                self.writer.keep_logs(resource, others)

    def inspect(self, job_is_alive: bool = True) -> None:
        if self._watcher:
            spans = self._watcher.running(list(self._job.open.values())) if job_is_alive else []
            self._tell_open_work(self._watcher.open_work(spans, time.time_ns()), job_is_alive)
            logs, gauges = self._watcher.inspect(spans, time.time_ns())
            if logs:
                self.writer.put_logs(self._resource(self._job), logs)
            if gauges:
                self._watcher_gauges.update(gauges)
                self.ship_points()

    def _tell_open_work(self, news: list[LogRecord] | None, job_is_alive: bool) -> None:
        """That nothing is open any more matters to a backend only at the end."""
        resource, sender = self._resource(self._job), self.writer.sender
        nothing = [
            LogRecord(time.time_ns(), "no long work is open", {OPEN_SPAN: ""}, is_warning=False)
        ]
        if news:
            self.writer.put_logs(resource, news)
            self._has_told_open_work = True
        elif self._has_told_open_work and not job_is_alive:
            self.writer.put_logs(resource, nothing)
        elif news is not None:
            self.writer.keep_logs(resource, nothing)
        self._not_yet_spans = self._not_yet_spans if news is None else news
        if sender and sender.wants(TRACES) and not sender.is_taken(LOGS):  # as with Jaeger or Tempo
            told, self._not_yet_spans = self._not_yet_spans, []
            self.writer.send_spans(resource, list(map(_as_span, told)))

    def dead_workers(self) -> list[int]:
        return [pid for pid in self._processes if pid != self._owner and not is_alive(pid)]

    def interrupt_open_spans(self, pids: Sequence[int] | None, when: int, signal: str = "") -> None:
        """End what these processes (by default, all) left open. `signal` ended the job's own."""
        pids = list(self._processes) if pids is None else pids
        for pid in pids:
            process = self._processes[pid]
            spans = list(process.open.values())
            if pid == self._owner and self._watcher:
                spans = self._watcher.left_behind(spans)
            process.open = {}
            cause = {SIGNAL: signal} if signal and pid == self._owner else {}
            spans = [span if span.end else _interrupted(span, when, cause) for span in spans]
            process.important += spans
            if self.writer.config.app_sends_spans:  # its provider never saw these end
                self.writer.send_spans(self._resource(process), spans)
        self.ship_spans()
        for pid in set(pids) - {self._owner}:
            resource = self._processes.pop(pid).resource
            if resource and self.writer.listener:
                self.writer.listener.forget(resource)

    def _resource(self, process: _Process) -> Attributes:
        return process.resource or self._job.resource or {}


def _as_span(record: LogRecord) -> SpanRecord:
    ids = record.trace_id, records.random_id(8), record.span_id
    return SpanRecord(*ids, STILL_OPEN, record.time, record.time, record.attributes)


def _interrupted(span: SpanRecord, when: int, cause: Attributes) -> SpanRecord:
    return span._replace(
        end=max(when, span.start),
        attributes={**span.attributes, **cause, INTERRUPTED: True, "error.type": "interrupted"},
        error="the process ended before this span did",
    )
