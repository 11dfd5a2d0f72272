"""Turns the samplers' windows into records for the run folder, metrics, and notes on spans."""

import collections
import time

from torch_otel_exporters import descriptors
from torch_otel_exporters.courier.batcher import JobFacts, Observations
from torch_otel_exporters.records import LogRecord, Points, SpanRecord, add_point

from ... import schema
from ...core.steps.open_work import OpenWork
from ...core.steps.sampling import Allowance
from ...core.tracing import clock
from . import profiles, span_notes
from .samplers import WINDOW, JobSampler, Window, WorkerSampler
from .timeline import Timeline
from .training_loop import TrainingLoop

_SHARE_OF_A_CORE, _SHARE_FOR_A_WORKER = 0.011, 0.005  # the first includes the second
_MOST_SAMPLES, _MOST_THREADS = 60_000, 64  # that are remembered
_WAIT_AT_A_FLUSH = 1.0
_LEAST_WINDOW = 0.25  # seconds; a program that flushes in every step must not keep py-spy starting


class SampleObserver:
    """All of it runs on the courier's main thread."""

    def __init__(self, pid: int, open_work: OpenWork) -> None:
        self._is_wanted = open_work.status().wants_samples
        self._job = JobSampler(pid, open_work, _SHARE_OF_A_CORE)
        self._worker: WorkerSampler | None = None
        self._timelines: dict[int, Timeline] = collections.defaultdict(Timeline)
        # Any other thread is added once it has taken a step.
        self._exported_until = {schema.MAIN_THREAD: 0, schema.WORKER: 0}
        self._main_thread: int | None = None
        self._sampled_until, self._has_told_problem = 0, False
        self._early_ends = Allowance(per_second=0.1, most=3)
        self._first_step_at = self._first_break_at = 0
        self._in_steps: dict[str, float] = collections.defaultdict(float)  # seconds by activity
        self._listed: dict[str, float] = collections.defaultdict(float)  # the sums of some lists
        self._phases = dict.fromkeys(schema.PHASES, 0.0)  # as far as they have been counted

    def hear(self, record: LogRecord) -> None:
        if schema.STEPS_NUMBERS in record.attributes:
            self._first_step_at = self._first_step_at or record.time
            for thread in set(record.attributes.get(schema.STEPS_THREADS, ())):
                self._exported_until.setdefault(thread, 0)
            for key in (schema.STEPS_DURATIONS, *schema.STEPS_ON_DEVICE.values()):
                self._listed[key] += sum(record.attributes.get(key, ()))
        elif (pids := record.attributes.get(schema.WORKERS)) and self._is_wanted:
            self._worker = self._worker or WorkerSampler(_SHARE_FOR_A_WORKER)
            self._worker.follow(pids[0])
            self._job.share_of_a_core = _SHARE_OF_A_CORE - _SHARE_FOR_A_WORKER

    def would_add_to(self, span: SpanRecord) -> bool:
        if span.name == schema.STARTUP:
            self._first_step_at = span.end
            self._job.use_high_rate()
            return True
        if schema.BREAK_PLACES in span.attributes and not self._first_break_at:
            self._first_break_at = span.start
            self._job.use_high_rate()
        is_sampled = self._is_wanted and not self._job.problem
        return is_sampled and span_notes.may_have_a_line(
            span.attributes, (span.end - span.start) / 1e9
        )

    def observations(self, held: list[SpanRecord], job: JobFacts, at_once: bool) -> Observations:
        self._take_windows()
        is_awaited = any(span.end > self._sampled_until for span in held)
        age = time.monotonic() - self._job.began_at
        if at_once and (is_awaited or job.has_ended or age > _LEAST_WINDOW):
            samplers = list(filter(None, (self._job, self._worker)))
            for patience in (0.0, _WAIT_AT_A_FLUSH):
                for sampler in samplers:
                    sampler.cut_short(patience, job.has_ended)
            self._take_windows()
        elif is_awaited and age > 1 and self._early_ends.has_some(time.monotonic_ns()):
            self._early_ends.spend(1)
            self._job.cut_short()
        overdue = clock.now() - (WINDOW + 2) * 10**9
        ready = (s for s in held if at_once or s.end <= max(self._sampled_until, overdue))
        points: Points = {}
        completed = [self._completed(span, job, points) for span in ready]
        return Observations(completed, self._records(job, points), points)

    def _take_windows(self) -> None:
        while self._job.windows:
            window = self._job.windows.popleft()
            self._main_thread = self._main_thread or window.main_thread
            for thread in window.threads:
                label = schema.MAIN_THREAD if thread == self._main_thread else thread
                self._sampled_until = max(self._sampled_until, self._add(label, window, thread))
        while self._worker and self._worker.windows:
            window = self._worker.windows.popleft()
            for thread, samples in window.threads.items():
                if any(site for _, site in samples):
                    self._add(schema.WORKER, window, thread)
        by_age = sorted(self._timelines, key=lambda label: self._timelines[label].end)
        for label in by_age[:-_MOST_THREADS]:
            if label not in (schema.MAIN_THREAD, schema.WORKER):
                del self._timelines[label]
                self._exported_until.pop(label, None)

    def _add(self, label: int, window: Window, thread: int) -> int:
        timeline = self._timelines[label]
        for taken, site in window.threads[thread]:
            timeline.add(taken, site, window.rate)
        timeline.forget_all_but(
            _MOST_SAMPLES if label == schema.MAIN_THREAD else _MOST_SAMPLES // 30
        )
        return timeline.end

    def _completed(self, span: SpanRecord, job: JobFacts, points: Points) -> SpanRecord:
        if span.name == schema.STARTUP:
            notes = span_notes.of_startup(span, self._timelines[schema.MAIN_THREAD])
            for name, key in schema.STARTUP_IN.items():
                points[schema.STARTUP_SECONDS, (("part", name),)] = notes[key]
            return span._replace(attributes=span.attributes | notes)
        timeline = self._timelines[span.attributes.get(schema.STEP_THREAD, schema.MAIN_THREAD)]
        notes = span_notes.of_slow_step(span, timeline, schema.ACCELERATOR in job.resource)
        return span._replace(attributes=notes | span.attributes)

    def _records(self, job: JobFacts, points: Points) -> list[LogRecord]:
        """Until a process takes a step or breaks a graph, its samples only wait in memory."""
        records = []
        first = min(filter(None, (self._first_step_at, self._first_break_at)), default=0)
        for label, since in self._exported_until.items() if first else ():
            timeline, since = self._timelines[label], max(since, first - 10**9)
            if timeline.end > since:
                self._exported_until[label] = timeline.end
                facts = {schema.SAMPLES: timeline.dumps(since), schema.SAMPLES_OF: label}
                records.append(LogRecord(timeline.end, "stack samples", facts, is_warning=False))
                if label != schema.WORKER and self._first_step_at:
                    new = timeline.profile([(max(since, self._first_step_at), timeline.end)])
                    for activity, seconds in TrainingLoop(new).by_phase(new).items():
                        self._in_steps[activity] += seconds
                    has_device = schema.ACCELERATOR in job.resource
                    own = sum(time for site, time in new.items() if site.is_host_work(has_device))
                    add_point(points, schema.HOST_WORK, (), own)
        # Only at these moments are the samples as recent as the totals.
        if self._in_steps and (records or job.has_ended):
            points |= self._more_of_each_phase(job.totals)
        if self._job.problem and not self._has_told_problem:
            self._has_told_problem = True
            points[schema.MISSING, (("feature", "lines"),)] = 1
            message = (
                f"stacks are not sampled, so no line of code can be named: {self._job.problem}"
            )
            records.append(
                LogRecord(clock.now(), message, {schema.SAMPLES_PROBLEM: self._job.problem})
            )
            if not job.resource.get(schema.RANK):
                descriptors.warn(message)
        return records

    def _more_of_each_phase(self, totals: Points) -> Points:
        in_steps = (key for key in totals if key[0] == schema.STEP_SECONDS)
        ledger = {labels[0][1]: totals[instrument, labels] for instrument, labels in in_steps}
        scale = sum(ledger.values()) / (self._listed[schema.STEPS_DURATIONS] or 1.0)
        on_device = {name: self._listed[k] * scale for name, k in schema.STEPS_ON_DEVICE.items()}
        phases = profiles.split_work(self._in_steps, ledger, on_device)
        more = {phase: max(0.0, seconds - self._phases[phase]) for phase, seconds in phases.items()}
        # Counters cannot fall, so what one phase was given too much is kept from the others.
        room = max(0.0, sum(phases.values()) - sum(self._phases.values()))
        factor = room / (sum(more.values()) or 1.0)
        for phase, seconds in more.items():
            self._phases[phase] += seconds * factor
        return {(schema.PHASE_SECONDS, (("phase", p),)): s * factor for p, s in more.items()}
