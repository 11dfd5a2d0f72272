"""The user's own `span()` blocks. They are always exported, whatever the budget."""

import threading
from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context

from .. import safety
from . import context
from .block import Block
from .context import NO_CONTEXT
from .host import Host
from .step import InnerSpan, Step
from .steps import Steps


class UserSpan(Block):
    """Tells the step around it where it lay, so that the step's ranges can go under it."""

    __slots__ = ("_step", "as_inner", "attributes", "name")
    _step: Step | None  # of a span that the tap began
    as_inner: tuple[int, int] | None  # the thread and the end of one that the tap ended

    def __init__(self, steps: Steps, name: str, attributes: Mapping[str, Any] | None) -> None:
        tracer = steps.tracer
        super().__init__(tracer, name, None, tracer.clean(attributes) if attributes else {}, False)
        self._owner, self.ended, self.trace_id, self.span_id = steps, False, 0, 0
        self._step = self.parent = self.as_inner = self._context_token = None

    def keep(self) -> None:
        if self._step:
            self._take_over(self._step)

    @safety.shielded
    def _take_over(self, step: Step) -> None:
        """The tap has given this span its ids and has announced it, and may have exported it."""
        with self._owner.lock:
            step.keep()
            if self.placed:
                return
            self.tracer.place(self, self.parent, NO_CONTEXT)
            self._step = self.parent = None
            if self.ended or not self.tracer.is_open(step):
                self.tracer.forget(self)
            else:  # again, and whatever the backlog, so that the client knows that it is open
                self._sink.announce(self.record(0), True)

    def end(self, end_time: int | None = None) -> None:
        self.keep()
        super().end(end_time)

    def finish(self, end: int) -> None:
        self.end(end)
        if step := self._owner.current():
            step.add_inner(InnerSpan(self, threading.get_native_id(), end))


def enter(host: Host, name: str, attributes: Mapping[str, Any] | None) -> UserSpan:
    span, outer = UserSpan(host.steps, name, attributes), context.current()
    try:
        host.tracer.place(span, host.steps.parent(), outer)
        span.announce()
        span.enter(Context({**outer, context.SPAN_KEY: span}))
        if host.range_repeated:
            host.range_repeated.notify(span.name)
    except BaseException:
        span.leave(None)  # the program will not
        raise
    return span
