"""Where spans and metrics go: a run folder, an endpoint, or the app's providers."""

import random

import pytest
import torch
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased, TraceIdRatioBased
from opentelemetry.trace import NonRecordingSpan, SpanContext, use_span

import torch_otel
from support import spans
from support.jobs import our_lines
from support.models import compiled, double
from torch_otel_exporters import IndependentIdGenerator

ONE_SPAN = "api/one_span.py"


def provider_with_memory(**options):
    exporter, provider = InMemorySpanExporter(), TracerProvider(**options)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def test_with_nothing_configured_one_line_says_where_the_run_is(jobs):
    result = jobs.run(ONE_SPAN, env={"TORCH_OTEL_OUTPUT_DIR": None})
    (line,) = result.stderr.splitlines()
    assert "torch-otel-runs" in line and "OTEL_EXPORTER_OTLP_ENDPOINT" in line
    assert spans.from_folder(jobs.folder / "torch-otel-runs").tree() == "work"


def test_a_run_folder_combines_with_an_endpoint(jobs, receivers):
    receiver = receivers("http/json").start()
    jobs.run(ONE_SPAN, env=receiver.env)
    assert receiver.spans.one("work").id == jobs.spans.one("work").id


def test_the_global_provider_is_used_and_never_replaced(jobs):
    result = jobs.run(
        "core/global_provider.py",
        env={"TORCH_OTEL_OUTPUT_DIR": None},
    )
    assert '"name": "work"' in result.stdout
    of_ids, of_the_exporter = our_lines(result.stderr)
    assert "IndependentIdGenerator" in of_ids and "no OTLP exporter" in of_the_exporter
    assert not (jobs.folder / "torch-otel-runs").exists()


def test_an_apps_provider_and_a_run_folder_get_the_same_spans(record):
    provider, exporter = provider_with_memory(id_generator=IndependentIdGenerator())
    record(tracer_provider=provider)
    state = random.getstate()
    function = compiled(double)
    for _ in range(2):
        with torch_otel.step():
            function(torch.ones(2))
    written = record.spans
    given = spans.from_sdk(exporter.get_finished_spans())
    assert {(s.name, s.id, s.parent) for s in given} == {(s.name, s.id, s.parent) for s in written}
    assert len(given.named("torch.compiled_region")) == 2 and not given.orphans()
    assert random.getstate() == state


def test_a_compile_under_an_unsampled_span_is_its_own_trace_with_a_link():
    provider, exporter = provider_with_memory(sampler=ParentBased(ALWAYS_ON))
    torch_otel.instrument(tracer_provider=provider)
    with use_span(NonRecordingSpan(SpanContext(5, 6, True))), torch_otel.span("hidden"):
        compiled(double)(torch.ones(2))
    assert torch_otel.flush(60)
    found = spans.from_sdk(exporter.get_finished_spans())
    compile = found.one("torch.compile")
    assert (compile.parent, [int(link[0], 16) for link in compile.links]) == ("", [5])
    assert {span.trace for span in found} == {compile.trace}


@pytest.mark.parametrize(
    ("ratio", "tree"), [(0, ""), (1, "torch.step\n  work")], ids=["none", "all"]
)
def test_the_apps_sampler_decides(ratio, tree):
    asked = []

    class Noting(TraceIdRatioBased):
        def should_sample(self, parent_context, trace_id, name, *arguments, **options):
            asked.append(name)
            return super().should_sample(parent_context, trace_id, name, *arguments, **options)

    provider, exporter = provider_with_memory(sampler=ParentBased(Noting(ratio)))
    torch_otel.instrument(tracer_provider=provider)
    with torch_otel.step(), torch_otel.span("work"):
        pass
    assert torch_otel.flush(60) and "torch.step" in asked
    assert spans.from_sdk(exporter.get_finished_spans()).tree() == tree


def test_an_apps_meter_provider_gets_exact_counts():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    function = compiled(double)
    for _ in range(2):
        torch_otel.instrument(span_exporter=InMemorySpanExporter(), meter_provider=provider)
        for _ in range(50):
            function(torch.ones(2))
        torch_otel.uninstrument()
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    values = {m.name: [point.value for point in m.data.data_points] for m in scope.metrics}
    assert values["torch.compiled_region.calls"] == [100]
    assert values["torch.cache_lookup.duration.bucket"][-1] == 99


def test_flush_is_false_when_the_exporter_fails():
    class Failing(InMemorySpanExporter):
        def export(self, spans):
            return SpanExportResult.FAILURE

    torch_otel.instrument(span_exporter=Failing())
    with torch_otel.span("work"):
        pass
    assert not torch_otel.flush()
