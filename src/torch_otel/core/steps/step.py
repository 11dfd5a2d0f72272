"""What is recorded of one training step or request, and of a `span()` block."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any, Protocol

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext

from torch_otel_exporters.values import clean_text

from ... import schema
from ..._torch.autograd_threads import this_thread
from ..._torch.recorder import DeviceStep
from ..tracing import clock
from ..tracing.block import Block
from ..tracing.context import NO_CONTEXT, SPAN_KEY
from ..tracing.span import MAX_NAME
from ..tracing.tracer import Tracer


class State(enum.Enum):
    """Where a step is in its life. It goes through these in order, and may skip the second."""

    OPEN = enum.auto()
    ON_DEVICE = enum.auto()  # the program has left it, and the device has not
    WAITING = enum.auto()  # for the judge
    JUDGED = enum.auto()


OPEN, ON_DEVICE, WAITING, JUDGED = State
_IN_SET_UP = ("checkpoint", "input")  # loading weights, and the first batch


class Owner(Protocol):
    """What a step and a span ask of `Steps`."""

    tracer: Tracer

    def keep(self, step: Step) -> None: ...

    def leave(self, step: Step, end: int) -> None: ...

    def leave_span(self, span: UserSpan, end: int) -> None: ...


class Step(Block):
    """A step is only a number and two times, until something needs it as a span.

    `keep()` places it in a trace, so that it can be a parent. Its calls and ranges, its *detail*,
    are exported only if the budget allows or `keep_whole()` was called.
    """

    __slots__ = (
        "_owner",
        "end_time",
        "epoch",
        "number",
        "outer_context",
        "state",
        "thread",
        "token",
    )
    name = schema.STEP
    is_step = True  # False for an automatic one that no optimizer step ended
    is_request = False  # it stands beside the calls of its server span, and not around them
    wants_detail = follows_set_up = False
    training_began = 0  # the monotonic start of its first compile, or else of its DataLoader
    spans: Sequence[UserSpan] = ()  # the first ones in it, in the order of their starts
    times: Mapping[str, int] = {}
    times_before: Mapping[str, int] = {}  # since the last step ended
    own_time_before = 0  # the rank's own work in that time
    tokens = 0
    size = 1.0  # its tokens over the typical number, if that is more than 1
    spread = 1.0  # see `Routes.spread`
    slow_reason = route = ""
    beside_compile = 0  # the nanoseconds of it in which another thread or task compiled
    compile_links: tuple[SpanContext, ...] = ()
    on_device: DeviceStep | None = None

    def __init__(
        self,
        owner: Owner,
        token: int,
        number: int,
        epoch: int,
        started: int,
        outer_context: Context | None,
    ) -> None:
        """`started` is monotonic. An automatic step has no context."""
        self.tracer, self._owner, self.thread = owner.tracer, owner, get_ident()
        self.token = self.span_id = token
        self.number, self.epoch, self.state = number, epoch, OPEN
        self.clock_offset = offset = clock.offset
        self.start_time, self.end_time = started + offset, 0
        self.outer_context, self._context_token, self.ended = outer_context, None, False
        parent: Any = outer_context.get(SPAN_KEY) if outer_context else None
        # A step that an earlier one scheduled comes after it, not inside it.
        if type(parent) is Step and parent.ended:
            parent = None if type(parent.parent) is Step else parent.parent
        self.parent = parent

    @property
    def is_automatic(self) -> bool:
        return self.outer_context is None

    def keep(self) -> None:
        if not self.placed:
            self._owner.keep(self)

    def keep_whole(self) -> None:
        self.wants_detail = True
        self.keep()

    def end(self, end_time: int | None = None) -> None:
        self.keep()
        super().end(end_time)

    def add_time(self, category: str, nanoseconds: int) -> None:
        """Say what part of the step was spent on. It is exported as `torch.step.time.<category>`."""
        self.times = {**self.times, category: self.times.get(category, 0) + nanoseconds}

    def without_compiles(self, duration: int) -> int:
        """Its usual time, where none is known. Only a compile beside nearly all of it is taken off."""
        beside = self.beside_compile if self.beside_compile >= 0.9 * duration else 0
        return max(0, duration - beside - self.times.get("compile", 0))

    def start_after_set_up(self, training_began: int) -> None:
        """What came before this monotonic time was start-up, and no part of the step."""
        self.start_time, self.follows_set_up = training_began + self.clock_offset, True
        self.times = {name: time for name, time in self.times.items() if name not in _IN_SET_UP}

    def finish(self, end: int) -> None:
        self._owner.leave(self, end)

    def finish_as_no_step(self) -> None:
        self.is_step = False
        self.finish(self.now())

    def let_go(self) -> None:
        """A task that the step scheduled may hold it for long, so it must not hold other steps."""
        self.outer_context = NO_CONTEXT
        if self.spans:
            self.spans = ()
        if type(self.parent) is Step:
            self.parent = None

    def is_recording(self) -> bool:
        if self.parent is not None:
            self.keep()  # the answer is the parent's, or its sampler's
        return super().is_recording()

    def get_span_context(self) -> SpanContext:
        """Work that outlives a step which was not kept goes under that step's parent."""
        self.keep()
        if self.placed or self.parent is None:
            return super().get_span_context()
        return self.parent.get_span_context()


class UserSpan(Block):
    """A `span()` block. It is always exported, but may wait for that until its step is judged."""

    __slots__ = ("_owner", "attributes", "end_time", "name", "outer_context", "thread", "waits_for")

    def __init__(
        self,
        owner: Owner,
        name: str,
        parent: trace.Span | None,
        outer_context: Context,
        started: int,
    ) -> None:
        self.tracer = tracer = owner.tracer
        is_clean = type(name) is str and 0 < len(name) <= MAX_NAME and name.isascii()
        self.name = name if is_clean else clean_text(str(name), MAX_NAME) or schema.UNNAMED
        self._owner, self.attributes, self.span_id = owner, {}, tracer.random_bits(64) or 1
        self.parent, self.outer_context, self.thread = parent, outer_context, this_thread.native_id
        self.clock_offset = offset = clock.offset
        self.start_time, self.end_time = started + offset, 0
        self._context_token, self.ended = None, False
        self.waits_for: Step | None = None

    def keep(self) -> None:
        if step := self.waits_for:
            self._owner.keep(step)

    def end(self, end_time: int | None = None) -> None:
        self.keep()
        super().end(end_time)

    def finish(self, end: int) -> None:
        self._owner.leave_span(self, end)

    def is_recording(self) -> bool:
        self.keep()  # the answer may be a sampler's
        return super().is_recording()
