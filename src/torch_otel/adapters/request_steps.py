"""Steps without code changes in a server: each is one server span of the app's own tracers."""

import functools
import sys
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from .. import safety, schema
from .._torch.importing import when_imported
from ..core.services import Adapter, Services
from ..core.steps.routes import Request
from ..core.steps.step import Step
from ..core.tracing import clock, context
from ..core.tracing.context import REQUEST_KEY, SPAN_KEY, STEP_KEY

_SDK = "opentelemetry.sdk.trace"


def _is_a_websocket(attributes: Any) -> bool:
    return any(
        (attributes or {}).get(key) in ("ws", "wss") for key in ("url.scheme", "http.scheme")
    )


class RequestSteps(Adapter):
    """Watches the SDK's tracers, since a span processor is not told of spans that are not sampled.

    The program's first `step()` or optimizer takes over. Requests are then still noted, for routes.
    """

    def install(self, services: Services) -> None:
        self._services, self._steps = services, services.steps
        self._makes_steps = services.options.auto_steps
        self._cancel = when_imported(_SDK, self._watch_tracers)
        services.steps.starting_explicit.add(self._stop_making_steps)
        services.optimizer_made.add(self._stop_making_steps)

    def uninstall(self) -> None:
        self._cancel()

    def _watch_tracers(self) -> None:
        tracer = sys.modules[_SDK].Tracer
        self._services.patches.observe(tracer, "start_span", after=self._span_started)

    def _span_started(
        self,
        span: Any,
        _: None,
        tracer: Any,
        name: str,
        parent: Any = None,
        kind: Any = None,
        attributes: Any = None,
        *others: Any,
        **more: Any,
    ) -> None:
        if kind is not SpanKind.SERVER or _is_a_websocket(attributes):
            return
        current = context.current()
        outer, trace_id = current.get(REQUEST_KEY), span.get_span_context().trace_id
        is_in_a_step = current.get(STEP_KEY) in self._steps.open
        if is_in_a_step and (outer is None or outer.span.get_span_context().trace_id == trace_id):
            return  # a framework and its instrumentation may each make a server span
        if not span.is_recording():  # such a span forgets its name
            span.name, span.update_name = name, functools.partial(setattr, span, "name")
        request, step = Request(span), None
        noted = {**current, REQUEST_KEY: request}
        if self._makes_steps:
            step = self._steps.begin(None, request=Context({**noted, SPAN_KEY: span}))
            step.is_request, step.attributes = True, {schema.STEP_SOURCE: "request"}
            noted[STEP_KEY] = step.token
        inside = Context(noted)
        span.end = functools.partial(_end, request, step, current, inside)
        context.attach(inside)

    def _stop_making_steps(self) -> None:
        self._steps.starting_explicit.include(self._stop_making_steps, False)
        self._makes_steps = False
        for step in reversed(list(self._steps.open.values())):
            if step.is_request:
                step.finish_as_no_step()


def _end(
    request: Request,
    step: Step | None,
    before: Context,
    inside: Context,
    *arguments: Any,
    **options: Any,
) -> None:
    vars(request.span).pop("end", None)
    # The span may end in another task, or under a later context. The server then drops ours with
    # the request's task, or when it leaves the context that it made for the request.
    if context.current() is inside:
        context.attach(before)
    request.end_time = clock.now()
    if step and not step.ended:
        safety.shielded(step.leave)(None)
    request.span.end(*arguments, **options)
