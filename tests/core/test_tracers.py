"""A span under any of torch's tracers reads no attribute, changes no graph and records nothing."""

import threading

import pytest
import torch
from opentelemetry import trace
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_otel
from support.waits import join

X = torch.ones(3)
KEPT = torch_otel.span("kept")


class Net(torch.nn.Module):
    def forward(self, x):
        mean, rows = x.mean(), x.shape[0]
        with torch_otel.step(rows), torch_otel.span("block", {"rows": rows, "means": [mean]}):
            trace.get_current_span().set_attributes({"mean": mean, "rows": rows})
            return x.sin()


def through_make_fx(mode, **options):
    return lambda: make_fx(Net(), tracing_mode=mode, **options)(X).code


def with_fake_tensors():
    with FakeTensorMode():
        return repr(Net()(torch.ones(3)))


def in_an_allowed_function():
    torch._dynamo.reset()
    inner = torch.compiler.allow_in_graph(lambda x: Net().forward(x))
    return torch.compile(lambda x: inner(x) + 1, backend="aot_eager", fullgraph=True)(X).tolist()


TRACERS = {
    "fx": lambda: torch.fx.symbolic_trace(Net()).code,
    "make_fx": through_make_fx("real"),
    "make_fx, symbolic": through_make_fx("symbolic"),
    "make_fx, before dispatch": through_make_fx("real", pre_dispatch=True),
    "fake tensors": with_fake_tensors,
    "allow_in_graph": in_an_allowed_function,
    "export": lambda: torch.export.export(Net(), (X,), strict=False).graph_module.code,
    "jit": lambda: torch.jit.trace(Net(), X, check_trace=False).code,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_graph_is_the_same_and_nothing_is_recorded(record, tracer):
    expected = TRACERS[tracer]()
    record()
    with torch_otel.span("outer"):
        assert TRACERS[tracer]() == expected
    assert not record.spans.named("block") and not record.spans.named("torch.step")


def test_another_thread_keeps_its_spans_while_fx_traces(record):
    def traced(x):
        other = threading.Thread(target=torch_otel.span("elsewhere")(lambda: None))
        other.start()
        join(other)
        return x

    record()
    torch.fx.symbolic_trace(traced)
    assert record.spans.one("elsewhere")


@pytest.mark.parametrize("is_on", [False, True])
def test_a_span_that_was_made_earlier_causes_no_graph_break(record, is_on):
    if is_on:
        record()
    own = torch_otel.span("own")

    def function(x):
        with KEPT, own:
            return x + 1

    assert torch.compile(function, backend="eager", fullgraph=True)(X).tolist() == [2, 2, 2]
