"""Judges ended steps: where their time went, whether they were slow, and whether they are exported.

It is the same on every rank and for every sink, with or without device time or the tap.
"""

import collections
import threading
from collections.abc import Callable

from torch_otel_exporters.records import LogRecord

from ... import safety, schema
from ..._torch.recorder import Recorder, StepEvents
from ...subscribers import Subscribers
from ..tracing.meters import Meters
from ..tracing.tracer import Tracer
from .ledger import Ledger
from .routes import Routes
from .sampling import ALWAYS_KEPT_NS, FIRST_STEPS, StepIdentity, StepSampler, is_chosen
from .step import JUDGED, Step

_LARGEST_BATCH = 32  # steps and spans; a batch pauses the job, and must do so for well under 2 ms
_COUNTED_AT_ONCE = 512  # a whole second of very short steps would be a long pause too


class Judge:
    """A batch is judged on the thread whose step ends it, or else in the background within a second."""

    def __init__(
        self, tracer: Tracer, meters: Meters, budget: float, place: Callable[[Step, bool], None]
    ) -> None:
        """`place` gives a step, and the spans that wait for it, their place in a trace."""
        self.sampler, self.ledger = StepSampler(budget), Ledger(meters)
        # The moment to add children. The events are None if the step is exported without detail.
        self.exporting: Subscribers[[Step, StepEvents | None]] = Subscribers()
        self.has_failed_step = False
        self._tracer, self._place = tracer, place
        self._count = self._last_end = 0
        self.after_fork()

    def after_fork(self) -> None:
        self.waiting: collections.deque[Step] = collections.deque()
        self._room, self._is_judging, self._lock = 1, False, threading.RLock()
        self.ledger.clear()
        self.routes = Routes()

    def take_route_counts(self) -> list[LogRecord]:
        with self._lock:
            return self.routes.take()

    def ends_batch(self, step: Step, duration: int) -> bool:
        """A step that is slow, has failed or is known to be exported never waits."""
        self._room -= 1 + len(step.spans)
        is_ordinary = step.is_step and step.error is None and duration < self.sampler.keep_from
        return self._room <= 0 or step.placed or step.wants_detail or not is_ordinary

    def judge_waiting(self, recorder: Recorder | None, identity: StepIdentity) -> list[Step]:
        judged: list[Step] = []
        if not (self.waiting or self._is_judging):
            return judged
        with self._lock:
            if self._is_judging or not self.waiting:  # a signal handler may interrupt a batch
                return judged
            try:
                self._is_judging = True
                self._tracer.gather(True)
                while self.waiting:
                    self._judge(self.waiting[0], recorder, identity)
                    judged.append(self.waiting.popleft())
                    judged[-1].let_go()
            finally:
                self._is_judging = False
                self._tracer.gather(False)
            # A batch holds about one routine step, so with a stride of 1 no step waits.
            is_settled = self._count >= 2 * FIRST_STEPS
            self._room = (
                min(self.sampler.stride or _LARGEST_BATCH, _LARGEST_BATCH) if is_settled else 1
            )
            if len(self.ledger.unmeasured) >= _COUNTED_AT_ONCE:
                self.ledger.count()
        return judged

    @safety.shielded
    def _judge(self, step: Step, recorder: Recorder | None, identity: StepIdentity) -> None:
        """If a signal handler's exception cuts this short, a second call only exports the step."""
        is_kept = has_detail = False
        events, reports_detail = None, identity.share.reports_detail
        duration = step.on_device.duration if step.on_device else step.end_time - step.start_time
        if step.state is not JUDGED:
            step.state = JUDGED
            if step.tokens:
                step.size = self.sampler.size_of(step.tokens)
            if (step.parent is not None or step.attributes) and step.is_step:
                self._follow_route(step, duration)
            is_kept, has_detail = self._decide(step, duration, reports_detail)
            events = (
                recorder.close_step(step.token, has_detail, step.clock_offset) if recorder else None
            )
            readings = recorder.take_times() if recorder else None
            if step.is_step:
                self.ledger.settle(step, duration, self._last_end, readings, self.sampler)
                self._count, self._last_end = self._count + 1, step.end_time
                self.has_failed_step |= step.error is not None
        # Ranges alone, such as a DataLoader's last fetch, are no reason to export a non-step.
        is_kept = is_kept or step.slow_reason == "compile_wait"
        if is_kept or step.placed or step.spans or (has_detail and events and events.calls):
            self._export(step, events if has_detail else None, has_detail, identity)
        if step.is_step:
            waited = step.times.get("compile_wait", 0) if step.compile_links else 0
            self.sampler.note(duration - waited, self._count, step.end_time - step.clock_offset)
            if step.route:
                self.routes.note(step.route, duration, waited + step.times.get("compile", 0))

    def _follow_route(self, step: Step, duration: int) -> None:
        """A heavy route is not slow for taking longer than a health check."""
        step.route = self.routes.name_of(step)
        if step.route and self.sampler.typical:
            usual = self.routes.typical(step.route) or step.without_compiles(duration)
            step.size *= max(1.0, usual / self.sampler.typical)
            step.spread = self.routes.spread(step.route)

    def _decide(self, step: Step, duration: int, reports_detail: bool) -> tuple[bool, bool]:
        """Whether the step itself is worth exporting, and whether its calls and ranges are."""
        sampler, now = self.sampler, step.end_time - step.clock_offset
        if reports_detail and step.is_step:
            is_first = self._count < FIRST_STEPS
            if is_first or is_chosen(step.number, step.epoch, sampler.stride):
                return True, True
        is_long = step.is_step and duration >= min(
            sampler.keep_from * step.size * step.spread, ALWAYS_KEPT_NS
        )
        is_slow = is_long and sampler.admit_slow(duration, now)
        is_kept = is_slow or step.error is not None
        is_unusual = is_kept or not step.is_step
        has_detail = step.wants_detail or (is_unusual and sampler.admit_unusual_detail(now))
        return is_kept, reports_detail and has_detail

    def _export(
        self, step: Step, events: StepEvents | None, has_detail: bool, identity: StepIdentity
    ) -> None:
        self._place(step, False)
        sampler, quota, is_slow = self.sampler, step.anchor.quota, bool(step.slow_reason)
        left = quota.left
        self.exporting.notify(step, events if step.sampled else None)
        if has_detail:
            is_unusual = is_slow or step.error is not None or not step.is_step
            sampler.charge(1 + left - quota.left, is_unusual)
        if step.is_step:
            facts = self.ledger.attributes(step)
            facts[schema.STEP_SLOW], facts[schema.STEP_DETAIL] = is_slow, has_detail
            if sampler.typical:
                of_route = step.route and self.routes.typical(step.route)
                facts[schema.STEP_TYPICAL] = (of_route or sampler.typical) / 1e9
            for link in step.compile_links if "compile_wait" in step.times else ():
                step.add_link(link)
            step.add_defaults(facts)
            if is_slow:
                step.make_important()
            if step.name != identity.name and step.name.startswith(schema.STEP):
                step.update_name(identity.name)  # the rank has become known since it began
        else:
            step.update_name(schema.OUTSIDE_STEPS)
            step.remove_attributes(schema.STEP_NUMBER, schema.STEP_EPOCH, schema.STEP_SOURCE)
        step.end(step.end_time)
