"""OpenTelemetry's current context. The two private things that we need of it are named here."""

import contextvars
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context

SPAN_KEY: str = next(iter(trace.set_span_in_context(trace.INVALID_SPAN, Context())))
STEP_KEY = "torch_otel.step"
REQUEST_KEY = "torch_otel.request"  # see `Request` in core/steps/routes.py
NO_CONTEXT = Context()

# The object behind attach() and detach(), and its ContextVar, which the tap reads directly.
runtime: Any = context._RUNTIME_CONTEXT
variable: Any = getattr(runtime, "_current_context", None)

# The same three calls without a Python frame each, which every step would pay for.
current: Callable[[], Any] = variable.get if variable else runtime.get_current
attach: Callable[[Context], Any] = variable.set if variable else runtime.attach
detach: Callable[[Any], None] = variable.reset if variable else runtime.detach


def current_span() -> trace.Span | None:
    span: trace.Span | None = current().get(SPAN_KEY)
    return span


def span_in(copied: contextvars.Context | None) -> trace.Span | None:
    """The current span of another thread, given the `contextvars` context that it is in."""
    span: trace.Span | None = (
        copied.get(variable, Context()).get(SPAN_KEY) if copied and variable else None  # type: ignore[assignment]
    )
    return span
