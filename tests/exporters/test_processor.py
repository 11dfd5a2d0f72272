"""CourierSpanProcessor in an app's own provider."""

import os

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind

from support import spans
from support.jobs import couriers_of
from support.receiver import wait_for
from torch_otel_exporters import CourierSpanProcessor


def test_the_processor_serves_any_provider(receiver, tmp_path):
    provider = TracerProvider()
    provider.add_span_processor(
        CourierSpanProcessor(
            endpoint=receiver.url, protocol=receiver.protocol, spool_dir=tmp_path, exit_timeout=60
        )
    )
    tracer = provider.get_tracer("app")
    with tracer.start_as_current_span("request", kind=SpanKind.SERVER, attributes={"n": 1}) as span:
        span.add_event("seen")
        tracer.start_span("never ended")
    assert provider.force_flush(60_000)
    provider.shutdown()
    wait_for(lambda: len(receiver.spans) == 2 and not couriers_of(os.getpid()))
    request, left_open = receiver.spans
    assert (request.attributes, request.events, request.resource["telemetry.sdk.name"]) == (
        {"n": 1},
        [("seen", {})],
        "opentelemetry",
    )
    assert left_open["torch_otel.interrupted"] and left_open.parent == request.id
    assert {span["kind"] for _, span in spans.items(receiver.requests, "Spans", "spans")} == {1, 2}
