"""The entry point for opentelemetry-instrument."""

import random
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import torch_otel
from support.jobs import PROGRAMS

UNEDITED = "cli/unedited.py"


@pytest.mark.integration
def test_opentelemetry_instrument_finds_us(jobs, receivers):
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    if not launcher.exists():
        pytest.skip("needs opentelemetry-distro")
    receiver = receivers("grpc").start()
    jobs.finish(
        jobs.launch(
            launcher, sys.executable, shutil.copy(PROGRAMS / UNEDITED, "job.py"), env=receiver.env
        ),
        status=7,
    )
    assert receiver.spans.one("torch.compile").id == jobs.spans.one("torch.compile").id
    assert receiver.spans.named("torch.compiled_region")


def test_our_spans_have_their_own_ids_under_the_default_generator(caplog):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    torch_otel.instrument(tracer_provider=provider)
    for dtype in (torch.float32, torch.float64, torch.float64):
        with provider.get_tracer("app").start_as_current_span("request"):
            torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2, dtype=dtype))
    assert torch_otel.flush(120)
    found = exporter.get_finished_spans()
    assert len({span.context.span_id for span in found}) == len(found) > 10
    assert len({span.context.trace_id for span in found}) == 3
    assert "OTEL_PYTHON_ID_GENERATOR=torch_otel" in caplog.text


def test_the_id_generator_that_the_warning_names_is_an_entry_point():
    (found,) = metadata.entry_points(group="opentelemetry_id_generator", name="torch_otel")
    state = random.getstate()
    assert found.load()().generate_trace_id() and random.getstate() == state
