"""Numbers the steps, decides which become spans, and tells the adapters about them."""

import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

from torch_otel_exporters.records import Attributes

from .. import safety, schema
from .._torch import autograd_threads
from .._torch.recorder import DeviceStep, PlainStepRunner, Recorder, StepEvents, StepTimes
from . import context
from .context import NO_CONTEXT, SPAN_KEY, STEP_KEY
from .device_queue import DeviceQueue
from .ledger import Ledger
from .meters import Meters
from .open_work import SOURCES, OpenWork
from .sampling import FIRST_STEPS, StepIdentity, StepSampler, is_chosen
from .step import Step
from .subscribers import Subscribers
from .tracer import Tracer

_MASK = 2**64 - 1
_SPANS_FOR_A_STEP = 40
_MAX_HELD = 1024
_COUNTED_AT_ONCE = 512  # a whole second of very short steps would be a long pause


class _Ended(NamedTuple):
    """A step that the host has left, with what was decided for it then."""

    step: Step
    end: int
    events: StepEvents | None
    kept: bool
    detail: bool


class Steps:
    """A step passes through `begin` and `finish`, unless the tap finds it plain; see plain_steps.py.

    Explicit steps are found through OpenTelemetry's context. The one automatic step is in no
    context, and belongs to the thread that opened it.
    """

    __slots__ = (  # those that the tap uses
        *("open", "automatic", "count", "_next_number", "_last_number", "_epoch", "_last_end"),
        *("plain_export", "_plain_attributes", "__dict__"),
    )

    def __init__(
        self,
        tracer: Tracer,
        meters: Meters,
        budget: float,
        identity: StepIdentity,
        monotonic: Callable[[], int] = monotonic_ns,
    ) -> None:
        self.starting: Subscribers[[bool]] = Subscribers()  # told whether the step is explicit
        self.starting_explicit: Subscribers[[]] = Subscribers()
        self.began: Subscribers[[Step]] = Subscribers()
        self.ended: Subscribers[[Step, int]] = Subscribers()  # with its duration, sampled or not
        # The moment to add children. The events are None if the step is exported without detail.
        self.exporting: Subscribers[[Step, StepEvents | None]] = Subscribers()
        self.tracer, self.identity, self.sampler = tracer, identity, StepSampler(budget)
        self.open: dict[int, Step] = {}
        self.automatic: Step | None = None
        self.count = 0
        self.has_failed_step = False
        self.ledger = Ledger(meters)
        self._monotonic, self._last_end = monotonic, 0
        self._recorder: Recorder | None = None
        self._open_work: OpenWork | None = None
        self._held: dict[int, _Ended] = {}
        self.device_queue = DeviceQueue(self)
        self.plain_runner: PlainStepRunner | None = None
        self.plain_export: object = None
        self._plain_attributes: Attributes | None = None
        self._next_number, self._last_number, self._epoch = 0, -1 << 70, 0
        self.lock = threading.RLock()

    def identify(self, identity: StepIdentity, open_work: OpenWork | None) -> None:
        self.identity, self._open_work = identity, open_work
        if open_work:
            open_work.describe_steps(identity.ids, identity.name)
        if self._recorder:
            self._recorder.set_open_work(open_work and open_work.memory)

    def use(self, recorder: Recorder) -> None:
        """Move the open steps to another recorder, and export what the old one holds of them."""
        recorder.set_open_work(self._open_work and self._open_work.memory)
        old, self._recorder = self._recorder, recorder
        for step in list(self.open.values()):
            events = old and old.close_step(step.token, False, step.now(), step.clock_offset)
            if events and self.identity.share.reports_detail:
                step.keep_whole()
                self.exporting.notify(step, events)
            recorder.open_step(step.token, step.is_automatic, step.thread, 0, 0, 0)
            if step.token not in self.open:  # its own thread has ended it meanwhile
                recorder.close_step(step.token, False, 0, 0)

    def forget(self) -> None:
        """Steps that are open now do nothing when they end."""
        self.open, self._held, self.automatic, self._open_work = {}, {}, None, None
        self.device_queue.waiting, self.ledger.is_in_device_time = {}, False

    def after_fork(self) -> None:
        self.forget()
        self.lock = threading.RLock()
        self.ledger.clear()

    # ---- Where work belongs

    def parent(self) -> trace.Span | None:
        """The span that new work on this thread belongs under."""
        current = context.current_span()
        if current is None and autograd_threads.this_thread.is_one:
            step = self.of_autograd_thread()
            current = context.span_in(autograd_threads.callers_context())
            return (self.parent_on(step.thread, current) or step) if step else current
        return self.parent_on(threading.get_ident(), current)

    def parent_on(self, thread: int, current: trace.Span | None) -> trace.Span | None:
        step = self.automatic
        if step is None or step.thread != thread:
            return current
        return current if (getattr(current, "start_time", 0) or 0) >= step.start_time else step

    def current(self) -> Step | None:
        step, automatic = self.open.get(context.current().get(STEP_KEY)), self.automatic
        return step or (
            automatic if automatic and automatic.thread == threading.get_ident() else None
        )

    def paying(self) -> Step | None:
        """The step that this thread's time counts for."""
        return self.current() or self.of_autograd_thread()

    def of_autograd_thread(self) -> Step | None:
        """On a GPU, backward runs on a thread of torch's own, for the step that is open."""
        if not autograd_threads.this_thread.is_one:
            return None
        callers = autograd_threads.callers_context()
        own = self.open.get(callers.copy().run(context.current).get(STEP_KEY)) if callers else None
        return own or next(reversed(list(self.open.values())), None)

    # ---- Beginning

    def begin(
        self,
        number: int | None,
        automatic: bool = False,
        token: int = 0,
        started: int = 0,
        thread: int = 0,
    ) -> Step:
        """`started` is monotonic, and may be in the past. `thread` is this one by default."""
        if self.starting_explicit and not automatic:
            self.starting_explicit.notify()
        if self.starting:
            self.starting.notify(not automatic)
        number = self._next_number if number is None else number
        number = (number + (1 << 63) & _MASK) - (1 << 63)
        self._next_number = number + 1
        if number <= self._last_number:  # numbers that start again must not share a trace
            self._epoch += 1
        self._last_number, epoch = number, self._epoch
        token, started = token or self.tracer.random_bits(63) or 1, started or self._monotonic()
        outer = None if automatic else context.current()
        step = self.open[token] = Step(self, token, number, epoch, started, outer)
        if thread:
            step.thread = thread
        try:
            # uninstrument() on another thread can take these away at any moment.
            recorder, open_work = self._recorder, self._open_work
            shown = recorder and recorder.open_step(
                token, automatic, step.thread, started, number, epoch
            )
            if (
                not shown
                and open_work
                and not open_work.post(token, started, number, epoch, automatic)
            ):
                step.keep()  # the courier must be told in the slow way
            if self.ledger.is_in_device_time and recorder:
                self.device_queue.start(token, recorder)
            if self.ledger.between_steps:
                self.ledger.claim_time_between(step)
            if outer is None:
                self.automatic = step
            else:
                step.enter(Context({**outer, SPAN_KEY: step, STEP_KEY: token}))
            if self.began:
                self.began.notify(step)
        except BaseException:
            step.leave(None)  # the program will not
            raise
        return step

    def split(self, step: Step, since: int) -> int:
        """A token for the next step, which gets what this one has recorded since it really ended."""
        successor = self.tracer.random_bits(63) or 1
        if self._recorder:
            self._recorder.split_step(step.token, successor, since)
        return successor

    def restart_numbers(self) -> None:
        self._next_number = 0

    def skip_number(self) -> None:
        self._last_number, self._next_number = self._next_number, self._next_number + 1

    @safety.shielded
    def keep(self, step: Step, announce: bool = True) -> None:
        with self.lock:
            # One with a trace id holds plain spans, so it is exported whether or not it is ours.
            if step.placed or not (step.trace_id or self._is_unfinished(step)):
                return
            name, ids, share, common = self.identity
            is_bare = step.name == schema.STEP and not (step.attributes or step.events or common)
            if step.name == schema.STEP:
                step.name = name
            own = {
                schema.STEP_NUMBER: step.number,
                schema.STEP_EPOCH: step.epoch,
                schema.STEP_SOURCE: SOURCES[step.is_automatic],
            }
            step.add_defaults({**own, **common})
            known_id = step.trace_id
            trace_id = known_id or ids.trace_id(step.epoch, step.number)
            own_trace = self.tracer.new_trace(trace_id, share.spans)
            outer = step.outer_context or NO_CONTEXT
            self.tracer.place(step, step.parent, outer, _SPANS_FOR_A_STEP, own_trace)
            if known_id and not self._is_unfinished(step):
                self.tracer.forget(step)
            elif announce:
                self._announce(step, is_bare and not (step.links or step.twin or step.parent))
            if step.plain_spans:
                step.take_over_plain_spans()

    def _is_unfinished(self, step: Step) -> bool:
        return not step.ended and (step.token in self.open or self.is_holding(step))

    def _announce(self, step: Step, is_bare: bool) -> None:
        """The courier can make a bare step's span from the open work, until the host leaves it."""
        open_work, ids = self._open_work, (step.trace_id, step.span_id, step.parent_id)
        is_shown = open_work and open_work.identify(step.token, *ids)
        if not (is_bare and is_shown) or step.holds or self.ledger.is_in_device_time:
            step.announce()

    # ---- Ending

    def finish(self, step: Step, end: int) -> None:
        """The host has left the step. If this is cut short, it can be called again."""
        token = step.token
        if token not in self.open:
            return  # it has ended, or began before a fork or before uninstrument()
        if step.plain_spans is not None:
            self.keep(step)
        if (open_work := self._open_work) and token in open_work.posted:
            open_work.remove(token)
        if step is self.automatic:
            self.automatic = None
        self.settle_plain()
        sampler, duration = self.sampler, end - step.start_time
        is_routine = self.count < FIRST_STEPS or is_chosen(step.number, step.epoch, sampler.stride)
        recorder = self._recorder if self.ledger.is_in_device_time else None
        if not (recorder and self.device_queue.add(step, end, is_routine, recorder)):
            self.conclude(step, end, duration, is_routine, None, None)
        self.open.pop(token, None)
        if step.is_step:
            self.count += 1
            self._last_end = end
            if step.error is not None:
                self.has_failed_step = True
            if self.count >= sampler.review_at and sampler.recent:
                sampler.review(self.count, end - step.clock_offset)
                self._plain_attributes = self._facts(False, False) | self.ledger.attributes({}, "")
                if len(self.ledger.unmeasured) >= _COUNTED_AT_ONCE:
                    self.ledger.count(sampler.typical)
        else:  # the next step takes its number
            self._next_number, self._last_number = step.number, step.number - 1
        if self.ended:
            self.ended.notify(step, duration)

    def settle_plain(self) -> None:
        """Catch up with the steps that the tap has ended by itself."""
        if self.plain_runner and (plain := self.plain_runner.take_plain_steps()):
            self.ledger.settle_plain(plain, self.sampler)
            self.sampler.recent.extend(plain.durations)

    def conclude(
        self,
        step: Step,
        end: int,
        duration: int,
        is_routine: bool,
        measured: StepTimes | None,
        timed: DeviceStep | None,
    ) -> None:
        """Judge the step by its duration, on the device if that is known, and export it if due."""
        sampler, ledger = self.sampler, self.ledger
        kept = detail = False
        is_unusual = duration >= sampler.keep_from or step.error is not None or not step.is_step
        if is_routine or is_unusual or step.placed:
            kept, detail = self._decide(step, duration, is_routine)
        if detail and step.placed:
            step.announce()  # it leaves the open work here, long before it is exported
        events = None
        if recorder := self._recorder:
            wanted = detail or step.holds > 0
            events = recorder.close_step(step.token, wanted, end, step.clock_offset)
            measured = measured or recorder.take_times()
        if timed:
            ledger.settle_on_device(step, timed, measured, sampler)
        elif step.is_step and (measured or is_unusual or step.times or step.times_before):
            ledger.settle(step, duration, self._last_end, measured, sampler)
        elif step.is_step:
            ledger.unmeasured.append(duration)
        if step.holds:
            self._hold(_Ended(step, end, events, kept, detail))
        elif kept or events:
            self._export(_Ended(step, end, events, kept, detail))
        if step.is_step:
            sampler.recent.append(duration)

    def _decide(self, step: Step, duration: int, is_routine: bool) -> tuple[bool, bool]:
        """Whether to export the step, and whether with its calls and ranges."""
        sampler, reports_detail = self.sampler, self.identity.share.reports_detail
        if is_routine and reports_detail and step.is_step:
            return True, True
        now = self._monotonic()
        is_slow = (
            step.is_step and duration >= sampler.keep_from and sampler.admit_slow(duration, now)
        )
        is_unusual = is_slow or step.error is not None or not step.is_step
        detail = reports_detail and is_unusual and sampler.admit_unusual_detail(now)
        kept = step.placed or is_slow or step.error is not None
        return kept, detail or (reports_detail and step.wants_detail)

    def _hold(self, ended: _Ended) -> None:
        self._held[ended.step.token] = ended
        self.open.pop(ended.step.token, None)
        if not ended.step.holds:  # another thread released it just now
            self.complete(ended.step)
        elif len(self._held) > _MAX_HELD:
            self.complete(next(iter(self._held.values())).step)

    def complete(self, step: Step) -> None:
        """Export a step that was held, with what it has gained since the host left it."""
        with self.lock:
            if ended := self._held.get(step.token):
                self._export(ended)
                del self._held[step.token]
                step.finish(ended.end)

    def is_holding(self, step: Step) -> bool:
        return step.token in self.device_queue.waiting or step.token in self._held

    def complete_all(self) -> None:
        for token in list(self.device_queue.waiting):
            self.device_queue.leave(token, None)
        for ended in list(self._held.values()):
            self.complete(ended.step)

    def _export(self, ended: _Ended) -> None:
        step, end, events, kept, detail = ended
        if events and self.identity.share.reports_detail:
            detail = detail or step.wants_detail or events.has_first_call
            # Ranges alone, such as a DataLoader's last fetch, are no reason to export a non-step.
            kept = kept or (detail and bool(events.calls))
        if kept or step.placed:
            self._describe(step, end, events if detail else None, detail)
            step.end(end)

    @safety.shielded
    def _describe(self, step: Step, end: int, events: StepEvents | None, detail: bool) -> None:
        if not step.placed:
            self.keep(step, announce=False)
        sampler, quota = self.sampler, step.anchor.quota
        left = quota.left
        self.exporting.notify(step, events if step.sampled else None)
        is_slow = bool(step.slow_reason)
        if detail:
            sampler.charge(
                1 + left - quota.left, is_slow or step.error is not None or not step.is_step
            )
        if not step.is_step:
            step.update_name(schema.OUTSIDE_STEPS)
            step.remove_attributes(schema.STEP_NUMBER, schema.STEP_EPOCH, schema.STEP_SOURCE)
            return
        times = self.ledger.attributes(step.times, step.slow_reason)
        step.add_defaults(self._facts(is_slow, detail) | times)
        if is_slow:
            step.make_important()
        if step.name != self.identity.name and step.name.startswith(schema.STEP):
            step.update_name(self.identity.name)  # the rank has become known since it began

    def _facts(self, is_slow: bool, has_detail: bool) -> Attributes:
        facts: Attributes = {schema.STEP_SLOW: is_slow, schema.STEP_DETAIL: has_detail}
        if self.sampler.typical:
            facts[schema.STEP_TYPICAL] = self.sampler.typical / 1e9
        return facts
