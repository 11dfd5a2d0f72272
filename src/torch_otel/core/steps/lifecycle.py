"""Records steps, and the `span()` blocks in them, as the program enters and leaves them.

A model evicts the CPU's caches, so each line that runs here costs many times its warm price.
Whatever can wait is therefore left to the judge, which takes the ended steps in batches.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from time import monotonic_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from ... import safety, schema
from ..._torch import autograd_threads
from ..._torch.recorder import PER_STEP, DeviceStep, Recorder, Tap
from ...subscribers import Subscribers
from ..tracing import context
from ..tracing.context import NO_CONTEXT, SPAN_KEY, STEP_KEY
from ..tracing.meters import Meters
from ..tracing.span import Span
from ..tracing.tracer import Tracer
from . import span_log
from .judge import Judge
from .open_work import SOURCES, OpenWork
from .sampling import StepIdentity
from .step import ON_DEVICE, OPEN, WAITING, Step, UserSpan

_MASK = 2**64 - 1
_SPANS_FOR_A_STEP = 40
_MOST_ON_DEVICE = 1024
_MOST_TOKENS = 2**48  # so that their sum fits in an exported number


class Steps:
    """Every step passes through `begin` and `leave`, and then goes to the judge.

    Explicit steps are found through OpenTelemetry's context. The one automatic step is in no
    context, and belongs to the thread that opened it.
    """

    def __init__(
        self,
        tracer: Tracer,
        meters: Meters,
        budget: float,
        identity: StepIdentity,
        monotonic: Callable[[], int] = monotonic_ns,
    ) -> None:
        self.tracer, self.identity, self._monotonic = tracer, identity, monotonic
        self.judge = judge = Judge(tracer, meters, budget, self._place)
        self.sampler, self.ledger, self.exporting = judge.sampler, judge.ledger, judge.exporting
        self.starting: Subscribers[[bool]] = Subscribers()  # told whether the step is explicit
        self.starting_explicit: Subscribers[[]] = Subscribers()
        self.began: Subscribers[[Step]] = Subscribers()
        self.ended: Subscribers[[Step]] = Subscribers()  # as the program leaves it
        self.slow_step: Subscribers[[]] = Subscribers()  # once one has been judged slow
        # A running profiler is about to show, under this name, something that has a span already.
        self.range_repeated: Subscribers[[str]] = Subscribers()
        self.open: dict[int, Step] = {}
        self.on_device: dict[int, Step] = {}
        self.automatic: Step | None = None
        self.count = 0
        self.device: Tap | None = None  # while steps are timed on the device
        self._recorder: Recorder | None = None
        self._tap: Tap | None = None
        self._open_work: OpenWork | None = None
        self._next_number, self._last_number, self._epoch = 0, -1 << 70, 0
        self._lock = threading.RLock()

    def identify(self, identity: StepIdentity, open_work: OpenWork | None) -> None:
        self.identity, self._open_work = identity, open_work
        if open_work:
            open_work.describe_steps(identity.ids, identity.name)
        if self._tap:
            self._tap.set_open_work(open_work and open_work.memory)

    def use(self, recorder: Recorder, tap: Tap | None) -> None:
        """Move the open steps to another recorder, and export what the old one holds of them."""
        self.judge_batch()
        old, self._recorder, self._tap = self._recorder, recorder, tap
        self.identify(self.identity, self._open_work)
        for step in list(self.open.values()):
            if old and old.leave_step(step.token, self._monotonic()):
                events = old.close_step(step.token, True, step.clock_offset)
                if self.identity.share.reports_detail:
                    step.keep_whole()
                    self.exporting.notify(step, events)
            recorder.open_step(step.token, step.is_automatic, step.thread, 0, 0, 0)
            if step.token not in self.open:  # its own thread has left it meanwhile
                recorder.leave_step(step.token, self._monotonic())

    def forget(self) -> None:
        """Steps that are open now do nothing when they end."""
        self.open, self.on_device, self.automatic, self._open_work = {}, {}, None, None
        self.device, self.ledger.is_in_device_time = None, False

    def after_fork(self) -> None:
        self.forget()
        self._lock = threading.RLock()
        self.judge.after_fork()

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

    # ---- Entering and leaving a step

    def begin(
        self,
        number: int | None,
        automatic: bool = False,
        token: int = 0,
        started: int = 0,
        thread: int = 0,
        request: Context | None = None,
    ) -> Step:
        """`started` is monotonic, and may be in the past. `thread` is this one by default.

        The step of a `request` goes under the span in that context, and is never the current span.
        """
        if self.starting_explicit and not (automatic or request):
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
        outer = None if automatic else request or context.current()
        step = self.open[token] = Step(self, token, number, epoch, started, outer)
        if thread:
            step.thread = thread
        try:
            if outer is None:
                self.automatic = step
            elif not request:
                step.enter(Context({**outer, SPAN_KEY: step, STEP_KEY: token}))
            # uninstrument() on another thread can take these away at any moment.
            recorder, open_work, device = self._recorder, self._open_work, self.device
            facts = started, number, epoch
            is_shown = recorder and recorder.open_step(token, automatic, step.thread, *facts)
            if not is_shown and open_work and not open_work.post(token, *facts, automatic):
                step.keep()  # the courier must be told in the slow way
            if device:
                self.take_device_times(device.start_on_device(token))
            if self.ledger.between_steps:
                self.ledger.claim_time_between(step)
            if self.began:
                self.began.notify(step)
        except BaseException:
            step.leave(None)  # the program will not
            raise
        return step

    def begin_with_tokens(self, number_and_tokens: tuple[int | None, int | None]) -> Step:
        number, tokens = number_and_tokens
        step = self.begin(number)
        step.tokens = min(max(tokens or 0, 0), _MOST_TOKENS)
        return step

    def leave(self, step: Step, end: int) -> None:
        """The program has left the step. If this is cut short, it can be called again."""
        token, recorder, device = step.token, self._recorder, self.device
        if token not in self.open:
            return  # it has been left, or began before a fork or before uninstrument()
        is_timed = device and device.end_on_device(token, step.is_step and not step.follows_set_up)
        step.end_time, open_work = end, self._open_work
        if step.spans and not step.placed:
            facts = step.start_time, end, step.number, step.epoch, step.outer_context is None
            self._log((span_log.STEP_LEFT, token, *facts))
        if recorder and recorder.leave_step(token, end - step.clock_offset):
            step.wants_detail = True
        if open_work and token in open_work.posted:
            open_work.remove(token)
        if step is self.automatic:
            self.automatic = None
        if is_timed:
            step.state, self.on_device[token] = ON_DEVICE, step
        else:
            step.state = WAITING
            self.judge.waiting.append(step)
        step.ended = True
        self.open.pop(token, None)
        if step.is_step:
            self.count += 1
        else:  # the next step takes its number
            self._next_number, self._last_number = step.number, step.number - 1
        if not is_timed and self.judge.ends_batch(step, end - step.start_time):
            self.judge_batch()
        elif len(self.on_device) > _MOST_ON_DEVICE:
            self.stop_waiting_for_device([next(iter(self.on_device))])
        if self.ended:
            self.ended.notify(step)

    def take_device_times(self, results: Iterable[DeviceStep]) -> None:
        is_due = False
        for timed in results:
            if step := self.on_device.pop(timed.token, None):
                step.on_device, step.state = timed, WAITING
                self.judge.waiting.append(step)
                is_due |= self.judge.ends_batch(step, timed.duration)
        if is_due:
            self.judge_batch()

    def stop_waiting_for_device(self, tokens: Iterable[int]) -> None:
        """These steps are judged by their time on the host."""
        for step in filter(None, (self.on_device.pop(token, None) for token in tokens)):
            step.state = WAITING
            self.judge.waiting.append(step)
        self.judge_batch()

    def judge_batch(self) -> None:
        judged = self.judge.judge_waiting(self._recorder, self.identity)
        if judged and (open_work := self._open_work):
            with self._lock:
                if not self._steps_with_waiting_spans():
                    open_work.span_log.clear()
                else:
                    for step in (step for step in judged if step.placed):
                        self._log((span_log.STEP_KEPT, step.token))
        if self.slow_step and any(step.slow_reason for step in judged):
            self.slow_step.notify()

    def split(self, step: Step, since: int) -> int:
        """Move the step's events after `since` to a new step, and return that one's token.

        It is used when we learn late that an automatic step has ended.
        """
        successor = self.tracer.random_bits(63) or 1
        if self._recorder:
            self._recorder.split_step(step.token, successor, since)
        return successor

    def has_begun_since(self, step: Step) -> bool:
        return (self._epoch, self._last_number) != (step.epoch, step.number)

    def restart_numbers(self) -> None:
        self._next_number = 0

    def skip_number(self) -> None:
        self._last_number, self._next_number = self._next_number, self._next_number + 1

    # ---- Entering and leaving a span

    def begin_span(self, name_and_attributes: tuple[str, Mapping[str, Any] | None]) -> UserSpan:
        (name, attributes), outer = name_and_attributes, context.current()
        step, parent = self.open.get(outer.get(STEP_KEY)), outer.get(SPAN_KEY)
        if step is None or self.automatic:
            step, parent = self.current(), self.parent()
        span = UserSpan(self, name, parent, outer, monotonic_ns())
        if attributes:
            span.attributes = self.tracer.clean(attributes)
        try:
            with self._lock:
                if step and len(step.spans) < PER_STEP:
                    step.spans = (*step.spans, span)
                    # The courier can work out the ids only of a step that begins a trace.
                    is_under_step = parent is step or getattr(parent, "waits_for", None) is step
                    if is_under_step and step.parent is None and not (step.placed or step.ended):
                        span.waits_for = step
                        self._log_span(span, step)
            if not (span.waits_for or span.placed):
                self._place_span(span)
                span.announce()
            span.enter(Context({**outer, SPAN_KEY: span}))
            if self.range_repeated:
                self.range_repeated.notify(span.name)
        except BaseException:
            span.leave(None)  # the program will not
            raise
        return span

    def leave_span(self, span: UserSpan, end: int) -> None:
        with self._lock:
            span.end_time, step = end, span.waits_for
            # The log holds only a span's name and attributes.
            if step and not (span.events or span.links or span.ok or span.error is not None):
                span.ended = True
                self._log_span(span, step)
                return
        span.end(end)

    def _log_span(self, span: Any, step: Step) -> None:
        ids, times = (span.span_id, span.parent.span_id), (span.start_time, span.end_time)
        self._log((span_log.SPAN, step.token, *ids, span.name, *times, span.attributes))

    def _log(self, entry: tuple[Any, ...]) -> None:
        if (open_work := self._open_work) and not open_work.span_log.add(entry):
            with self._lock:
                for step in self._steps_with_waiting_spans():
                    self._place(step, True)
                open_work.span_log.clear()

    def _steps_with_waiting_spans(self) -> list[Step]:
        steps = (*self.open.values(), *self.on_device.values(), *self.judge.waiting)
        return [step for step in steps if step.spans and not step.placed]

    # ---- Placing a step in its trace, because something needs its ids or the judge keeps it

    @safety.shielded
    def keep(self, step: Step) -> None:
        """An ended step that holds no span is past keeping, whenever it happens to be judged."""
        with self._lock:
            is_live = step.token in self.open or step.token in self.on_device
            if is_live or (step.spans and step.state is WAITING):
                had_waiting_spans = step.spans and not step.placed
                self._place(step, True)
                if had_waiting_spans:
                    self._log((span_log.STEP_KEPT, step.token))

    def keep_steps_with_spans(self) -> None:
        """Before a fork, whose child needs their ids, and before the session ends."""
        for step in self._steps_with_waiting_spans():
            self.keep(step)

    def _place(self, step: Step, announce: bool) -> None:
        with self._lock:
            if not step.placed:
                name, ids, share, common = self.identity
                step.name = name if step.name == schema.STEP else step.name
                step.attributes = {
                    schema.STEP_NUMBER: step.number,
                    schema.STEP_EPOCH: step.epoch,
                    schema.STEP_SOURCE: SOURCES[step.outer_context is None],
                    **common,
                    **step.attributes,
                }
                own_trace = self.tracer.new_trace(
                    ids.trace_id(step.epoch, step.number), share.spans
                )
                outer = step.outer_context or NO_CONTEXT
                self.tracer.place(step, step.parent, outer, _SPANS_FOR_A_STEP, own_trace)
                if step.state is OPEN and self._open_work:
                    self._open_work.identify(
                        step.token, step.trace_id, step.span_id, step.parent_id
                    )
                if announce:
                    step.announce(step.end_time)
            for span in step.spans:
                if span.waits_for:
                    span.waits_for = None
                    self._place_span(span)
                    if span.ended:
                        Span.end(span, span.end_time)
                    else:
                        span.announce()

    def _place_span(self, span: UserSpan) -> None:
        self.tracer.place(span, span.parent, span.outer_context)
        span.parent, span.outer_context = None, NO_CONTEXT  # or a long chain of spans stays alive
