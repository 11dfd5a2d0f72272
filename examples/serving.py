"""A FastAPI app with its own OpenTelemetry provider. Needs `fastapi` and `uvicorn`.

    uvicorn --app-dir examples --factory serving:create_app --host 127.0.0.1
    curl "127.0.0.1:8000/threaded?rows=13"
    torch-otel report

Each request is a step, and each compile and compiled call lands under the request that paid for it.
"""

from collections.abc import Awaitable, Callable

import torch
from fastapi import FastAPI, Request, Response
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind

import torch_otel
from torch_otel_exporters import CourierSpanProcessor, IndependentIdGenerator


@torch.compile(backend="aot_eager", dynamic=False)
def score(features: torch.Tensor) -> torch.Tensor:
    return features.sigmoid().mean()


def create_app() -> FastAPI:
    resource = Resource.create({"service.name": "scorer"})
    provider = TracerProvider(resource=resource, id_generator=IndependentIdGenerator())
    # Any processor works. This one also sends to OTEL_EXPORTER_OTLP_ENDPOINT if that is set.
    provider.add_span_processor(CourierSpanProcessor(output_dir="torch-otel-runs"))
    torch_otel.instrument(tracer_provider=provider)
    score(torch.ones(16, 8))  # once for each shape that you expect
    torch_otel.mark_warm()
    tracer = provider.get_tracer("scorer")
    app = FastAPI()

    @app.middleware("http")  # or opentelemetry-instrumentation-fastapi
    async def trace(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        name, attributes = f"GET {request.url.path}", {"url.query": request.url.query}
        with tracer.start_as_current_span(name, kind=SpanKind.SERVER, attributes=attributes):
            return await call_next(request)

    @app.get("/threaded")
    def on_a_worker_thread(rows: int) -> float:
        return score(torch.ones(rows, 8)).item()

    @app.get("/async")
    async def on_the_event_loop(rows: int) -> float:
        return score(torch.ones(rows, 8)).item()

    return app
