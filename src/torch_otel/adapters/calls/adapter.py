"""Cache lookups (guard evaluation), compiled regions, pre-graph bytecode and ranges."""

import collections
import threading
import time

from ... import schema
from ..._torch.recorder import MAX_LOOSE, Call, Durations, Recorder, StepEvents
from ...core.services import Adapter, Services
from ...core.steps.sampling import SPAN_SECONDS
from ...core.steps.step import Step
from ...core.tracing import clock
from . import call_spans
from .call_spans import SPANS_PER_CALL, Labels

_BURST_SECONDS = 10
_CALLS_PER_TURN = 48  # the job waits for the GIL while these become spans


class Calls(Adapter):
    """Turns the recorder's counts into metrics, and as many calls into spans as the budget allows.

    A step's calls are exported with the step. Those outside steps are drained in the background.
    """

    def install(self, services: Services) -> None:
        self._services, self._recorders = services, services.recorders
        self._labels: dict[int, Labels] = {}
        self._credit, self._granted_at = 0.0, time.monotonic()
        self._waiting: collections.deque[list[Call]] = collections.deque()
        self._lock = threading.RLock()
        services.steps.exporting.add(self._emit_step)
        services.recorders.replacing.add(lambda *_: self.flush(0))
        services.recorders.replaced.add(self._start_afresh)
        services.identity_changed.add(lambda: self._grant(0))
        services.compile_began.add(lambda *_: self._drain(_CALLS_PER_TURN))

    def after_fork(self) -> None:
        self._waiting.clear()
        self._lock = threading.RLock()

    def tick(self, is_once_a_second: bool) -> bool:
        earlier, self._granted_at = self._granted_at, time.monotonic()
        self._grant(self._granted_at - earlier)
        if is_once_a_second:
            self._count()
        return self._drain(_CALLS_PER_TURN)

    def flush(self, deadline: float) -> None:
        self._drain()
        self._count()

    def _start_afresh(self, recorder: Recorder) -> None:
        self._labels = {}
        self._grant(_BURST_SECONDS)

    def _labels_of(self, slot: int) -> Labels:
        if slot not in self._labels:
            compile_id, function, keys, _ = self._recorders.region(slot)
            named = self._services.tracer.clean({schema.FUNCTION: function})
            known = named if compile_id in ("", "?") else {**named, schema.COMPILE_ID: compile_id}
            function = named.get(schema.FUNCTION)
            suffix = f" {function}" if function else ""
            self._labels[slot] = Labels(
                function=self._services.meters.function_label(function or schema.UNKNOWN_FUNCTION),
                suffix=suffix,
                lookup_name=schema.LOOKUP + suffix,
                region_name=schema.REGION + suffix,
                region={**known, schema.FX_KEYS: list(keys)} if keys else known,
                hit={**known, schema.LOOKUP_RESULT: "hit"},
                eager={**named, schema.LOOKUP_RESULT: "eager"},
            )
        return self._labels[slot]

    def _grant(self, seconds: float) -> None:
        """Let calls outside steps spend the budget of the time that has passed."""
        budget, recorder = self._services.options.span_budget, self._recorders.recorder
        reports_detail = self._services.steps.identity.share.reports_detail
        rate = budget / (SPAN_SECONDS * SPANS_PER_CALL) if reports_detail else 0
        whole, self._credit = divmod(self._credit + rate * seconds, 1)
        if recorder and budget >= 1:
            recorder.grant(1 << 40, 1 << 40)
        elif recorder:
            recorder.grant(int(whole), min(int(rate * _BURST_SECONDS), MAX_LOOSE))

    def _count(self) -> None:
        add = self._services.meters.add
        for counts in self._recorders.take_counts():
            function = self._labels_of(counts.slot).function
            for result, count in (("hit", counts.hits), ("eager", counts.eager)):
                if count:
                    add(schema.LOOKUPS, count, result, function)
            if counts.calls or counts.self_time:
                add(schema.REGION_CALLS, counts.calls, function)
                add(schema.REGION_TIME, counts.self_time / 1e9, function)
            if counts.lookups:
                add(schema.LOOKUP_DURATION, _in_seconds(counts.lookups), function)
            if counts.pregraph:
                add(schema.PREGRAPH_DURATION, _in_seconds(counts.pregraph), function)

    def _drain(self, most: int | None = None) -> bool:
        """Make spans of calls outside steps, about `most` of them. True if some are left."""
        with self._lock:
            if recorder := self._recorders.recorder:
                self._waiting += _whole_calls(recorder.take_calls(clock.offset))
            calls: list[Call] = []
            while self._waiting and (most is None or len(calls) < most):
                calls += self._waiting.popleft()
            if calls:
                call_spans.emit_calls(self._services.tracer, self._labels_of, calls)
            return bool(self._waiting)

    def _emit_step(self, step: Step, events: StepEvents | None) -> None:
        if events:
            call_spans.emit_step(self._services.tracer, self._labels_of, step, events)


def _whole_calls(calls: list[Call]) -> list[list[Call]]:
    """Group calls with those nested in them, which come before them because they ended first."""
    groups: list[list[Call]] = []
    for call in reversed(calls):
        outer, start = groups[-1][0] if groups else None, call.lookup_start or call.start
        if outer and outer.thread == call.thread and 0 < outer.start <= start <= outer.end:
            groups[-1].append(call)
        else:
            groups.append([call])
    return groups[::-1]


def _in_seconds(durations: Durations) -> tuple[float, float, list[int]]:
    return durations.total / 1e9, durations.least / 1e9, durations.buckets
