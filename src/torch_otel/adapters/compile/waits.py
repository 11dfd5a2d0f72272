"""Waits for a compile: for Dynamo's lock, or for the thread or the event loop that is compiling."""

import threading
from time import monotonic_ns
from typing import NamedTuple

from opentelemetry.trace import SpanContext

from ... import schema
from ...core.services import Services
from ...core.tracing import clock

# A thread can miss the cache just before another's entry arrives, and then find the lock free.
_JUST_BEFORE = 200_000_000
_MOST_LINKS = 8


class _Finished(NamedTuple):
    thread: int
    end: int  # monotonic
    function: str | None
    span: SpanContext


class CompileWaits:
    """Measures from Dynamo's first look at a frame to the moment that it holds its lock."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._latest: _Finished | None = None
        self._thread_that_waited = 0  # if it is the one that holds Dynamo's lock

    def compile_finished(self, function: str | None, span: SpanContext) -> None:
        self._latest = _Finished(threading.get_ident(), monotonic_ns(), function, span)

    def tell_other_steps(self, start: int, end: int, span: SpanContext) -> None:
        """Any step that is still open may have waited. The judge decides that by its duration."""
        steps = self._services.steps
        paying = steps.paying()
        for step in list(steps.open.values()):
            if step is not paying and (overlap := end - max(start, step.start_time)) > 0:
                step.beside_compile += overlap
                step.compile_links = (*step.compile_links, span)[-_MOST_LINKS:]

    def follows_another_thread(self) -> bool:
        latest = self._latest
        return self._thread_that_waited == threading.get_ident() or bool(
            latest
            and latest.thread != threading.get_ident()
            and monotonic_ns() - latest.end < _JUST_BEFORE
        )

    def lock_taken(self, asked_at: int) -> None:
        latest, steps, now = self._latest, self._services.steps, monotonic_ns()
        self._thread_that_waited = 0
        if latest is None or latest.thread == threading.get_ident() or latest.end < asked_at:
            return
        self._thread_that_waited = threading.get_ident()
        attributes = {schema.WAITED_FOR: latest.function, schema.THREAD: threading.get_native_id()}
        start = asked_at + clock.offset
        span = self._services.tracer.start(
            schema.COMPILE_WAIT, steps.parent(), start, attributes, important=True
        )
        span.add_link(latest.span)
        span.end(now + span.clock_offset)
        self._services.meters.add(schema.COMPILE_WAIT_TIME, (now - asked_at) / 1e9)
        self._services.pauses.add_past("compile_wait", asked_at, now)
