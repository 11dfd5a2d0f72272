"""The same calls on the SDK's span and on ours, through each sink, give the same result."""

import asyncio
import contextlib
from importlib import metadata

import pytest
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceState

import torch_otel
from support import spans
from torch_otel import safety, schema
from torch_otel_exporters import CourierSpanProcessor, IndependentIdGenerator

INCOMING = {
    "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01",
    "tracestate": "ot=th:c,vendor=x",
    "baggage": "tenant=acme",
}


def propagation(block):
    token, headers = context.attach(propagate.extract(INCOMING)), {}
    with block("outer"), block("inner"):
        propagate.inject(headers)
    context.detach(token)
    version, trace_id, _, flags = headers.pop("traceparent").split("-")
    return version, trace_id, flags, headers


def an_unsampled_parent(block):
    token = context.attach(propagate.extract({"traceparent": INCOMING["traceparent"][:-1] + "0"}))
    with block("hidden") as span:
        seen = span.is_recording(), span.get_span_context().trace_flags.sampled
    context.detach(token)
    return seen


def links_and_events(block):
    with block("linked") as span:
        span.add_link(
            SpanContext(5, 6, True, trace_state=TraceState([("a", "b")])), {"why": "batch"}
        )
        span.add_link(trace.INVALID_SPAN_CONTEXT)
        for number in range(130):
            span.add_event(f"loaded {number}", {"rows": 4})


def statuses(block):
    ok, error = Status(StatusCode.OK), Status(StatusCode.ERROR, "bad")
    for name, sequence in {
        "ok is final": (ok, error),
        "ok beats error": (error, ok),
        "unset is ignored": (error, Status(StatusCode.UNSET)),
    }.items():
        with block(name) as span:
            for status in sequence:
                span.set_status(status)
    with contextlib.suppress(KeyError), block("raises"):
        raise KeyError("batch")


def changes_after_the_end(block):
    with block("done") as span:
        recording = [span.is_recording()]
    span.set_attribute("late", 1)
    span.set_status(StatusCode.ERROR)
    span.end()
    return [*recording, span.is_recording()]


def out_of_order(block):
    def stream(name):
        with block(name):
            yield

    with block("around"):
        first, second = stream("first"), stream("second")
        next(first), next(second), list(first)
        with block("between"):
            pass
        list(second)
    with block("afterwards"):
        pass


def in_tasks(block):
    async def request(name, began, other_began, fails):
        with contextlib.suppress(ValueError), block(name):
            began.set()
            await other_began.wait()
            with block(f"in {name}"):
                await asyncio.sleep(0)
            if fails:
                raise ValueError("no rows")

    async def both():
        events = asyncio.Event(), asyncio.Event()
        await asyncio.gather(request("b", *events, False), request("a", *events[::-1], True))

    asyncio.run(asyncio.wait_for(both(), 60))


SCENARIOS = (
    propagation,
    an_unsampled_parent,
    links_and_events,
    statuses,
    changes_after_the_end,
    out_of_order,
    in_tasks,
)


class CopyBaggage(SpanProcessor):
    def on_start(self, span, parent_context=None):
        span.set_attributes(baggage.get_all(parent_context))

    def force_flush(self, timeout_millis=0):
        return True


def provider_writing_to(folder, copies_baggage=True, **options):
    provider = TracerProvider(id_generator=IndependentIdGenerator(), **options)
    if copies_baggage:
        provider.add_span_processor(CopyBaggage())
    provider.add_span_processor(CourierSpanProcessor(output_dir=folder))
    return provider


def labelled(open_block):
    """Every step has the same name, so spans are compared by a label."""

    @contextlib.contextmanager
    def block(label):
        with open_block():
            trace.get_current_span().set_attribute("label", label)
            yield trace.get_current_span()

    return block


def exported(folder):
    found = [span for _, span in spans.items(spans.requests_in(folder), "Spans", "spans")]
    labels = {span["spanId"]: spans.attributes_of(span)["label"] for span in found}
    assert len(labels) == len(found)
    return {
        labels[span["spanId"]]: {
            "parent": labels.get(span.get("parentSpanId"), span.get("parentSpanId")),
            "tenant": spans.attributes_of(span).get("tenant"),
            "late": spans.attributes_of(span).get("late"),
            "events": [event["name"] for event in span.get("events", ())],
            **{key: span.get(key) for key in ("status", "links", "traceState")},
        }
        for span in found
    }


@pytest.fixture(scope="module", params=["courier", "provider"])
def sdk_results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    provider = provider_writing_to(folder, copies_baggage=request.param == "provider")
    block = labelled(lambda: provider.get_tracer("app").start_as_current_span("work"))
    results = [scenario(block) for scenario in SCENARIOS]
    assert provider.force_flush()
    provider.shutdown()
    return request.param, results, exported(folder)


@pytest.mark.parametrize("kind", ["span", "step", "one shared span", "one shared step"])
def test_our_span_behaves_as_the_sdks(sdk_results, kind, tmp_path):
    sink, expected_results, expected_spans = sdk_results
    provider = provider_writing_to(tmp_path) if sink == "provider" else None
    torch_otel.instrument(
        tracer_provider=provider, output_dir=None if provider else tmp_path, span_budget=1
    )
    new_scope = torch_otel.step if "step" in kind else lambda: torch_otel.span("work")
    shared = new_scope()
    block = labelled((lambda: shared) if "shared" in kind else new_scope)
    assert [scenario(block) for scenario in SCENARIOS] == expected_results
    assert torch_otel.flush(60)
    assert exported(tmp_path) == expected_spans and len(expected_spans) == 17
    if provider:
        provider.shutdown()


def test_blocks_that_end_out_of_order_leave_no_trace_behind(record):
    """Here the SDK would put every later span under the first generator's."""
    record(span_budget=1)

    def stream():
        with torch_otel.step():
            yield

    streams = [stream() for _ in range(3)]
    for each in streams:
        next(each)
    for index in (0, 2, 1):
        list(streams[index])
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_a_shared_span_in_exit_stacks_ends_with_its_own_task(record):
    record()
    shared = torch_otel.span("load")

    async def load(name, turns):
        with contextlib.ExitStack() as stack:
            stack.enter_context(shared)
            trace.get_current_span().set_attribute("name", name)
            for _ in range(turns):
                await asyncio.sleep(0)

    async def both():
        await asyncio.gather(load("short", 1), load("long", 3))

    asyncio.run(both())
    short, long = record.spans
    assert (short["name"], long["name"]) == ("short", "long") and short.end < long.end


class NeedsRoute(sampling.Sampler):
    def should_sample(self, parent, trace_id, name, kind=None, attributes=None, *rest, **more):
        return attributes["http.route"]

    def get_description(self):
        return "needs a route"


def test_a_sampler_that_raises_harms_nothing_and_every_step_is_counted(record, caplog):
    record(tracer_provider=TracerProvider(NeedsRoute(), id_generator=IndependentIdGenerator()))
    for _ in range(100):
        with torch_otel.step(), torch_otel.span("work"):
            pass
    assert record.total("torch.step.duration") == 100
    torch_otel.uninstrument()
    # A step that the machine held up is slow, and a run folder keeps those whatever the sampler says.
    assert [span for span in record.spans if not span.attributes.get(schema.STEP_SLOW)] == []
    assert len([r for r in caplog.records if r.name == "torch_otel"]) == 1
    assert sum(safety.errors.values()) == 200
    safety.errors.clear()


def test_the_scope_has_our_version(torch_otel_spans):
    with torch_otel.span("work"):
        pass
    (span,) = torch_otel_spans.spans
    assert span.instrumentation_scope.version == metadata.version("torch-otel")


def test_an_apps_meter_provider_gets_a_real_histogram_of_steps():
    reader = InMemoryMetricReader()
    torch_otel.instrument(tracer_provider=TracerProvider(), meter_provider=MeterProvider([reader]))
    for _ in range(30):
        with torch_otel.step():
            pass
    torch_otel.flush()
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert points["torch.step.duration"].count == points["torch.step.duration.count"].value == 30
    assert tuple(points["torch.step.duration"].explicit_bounds) == schema.STEP_BOUNDS
