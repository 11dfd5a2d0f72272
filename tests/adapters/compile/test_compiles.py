"""One torch.compile span for each root compile, with its steps."""

import os

import pytest
import torch

import torch_otel
from support.models import MARKS_ONLY_FOR_PROFILERS, Net, both_recorders, compiled, double

X = torch.ones(2, 4)


def assert_nested_in_time(found):
    for span in found:
        if parent := found.parent_of(span):
            assert parent.start <= span.start <= span.end <= parent.end, (span.name, parent.name)


def test_steps_nest_at_their_true_times_and_backward_is_its_own_compile(record):
    record()
    with torch_otel.step():
        compiled(Net(), backend="aot_eager")(X).sum().backward()
    found = record.spans
    forward, backward = found.named("torch.compile Net.forward")
    assert [s["torch.compile.kind"] for s in (forward, backward)] == ["forward", "backward"]
    assert forward["torch.compile.id"] == backward["torch.compile.id"] == "0/0"
    path = [span.name for span in found.ancestors(found.one("bytecode_tracing"))]
    assert path == ["compile_attempt_0", "entire_frame_compile", forward.name, "torch.step"]
    (metrics, _) = torch._dynamo.utils.get_compilation_metrics()
    frame = found.one("entire_frame_compile")
    assert (frame.end - frame.start) // 1000 == metrics.dynamo_cumulative_compile_time_us
    assert (forward["torch.compile.graph_op_count"], forward["torch.compile.guard_count"]) == (
        4,
        metrics.guard_count,
    )
    assert (forward["code.file.path"], forward["code.line.number"]) == (
        metrics.co_filename,
        metrics.co_firstlineno,
    )
    assert_nested_in_time(found)


def test_builds_on_pool_threads_belong_to_their_compile(record):
    record()
    constant = int.from_bytes(os.urandom(3), "big")  # a kernel that no cache has
    with torch._inductor.config.patch(compile_threads=2):
        torch.compile(lambda x: x.sin() * constant)(X)
    found = record.spans
    compile = found.one("torch.compile")
    builds = found.named("compile_file")
    assert builds and all(compile in found.ancestors(build) for build in builds)
    assert {span.kind for span in found if not span.parent} == {
        "torch.compile",
        "torch.compiled_call",
    }


def test_a_restart_is_not_a_failure(record):
    record()
    compiled(lambda x: x + 1 if x.sum() > 0 else x)(X)
    assert record.spans.named("torch.compile").values("torch.compile.outcome") == ["compiled"] * 2
    compiled(lambda x: (print(end=""), x + 1))(X)
    assert 1 in record.spans.values("torch.compile.restarts")
    assert [span.name for span in record.spans if span.error is not None] == []


def test_a_compile_while_the_user_handles_an_exception_has_not_failed(record):
    record()
    try:
        raise KeyError
    except KeyError:
        compiled(double)(X)
    assert record.spans.one("torch.compile").error is None


@pytest.mark.parametrize("suppress", [False, True])
def test_a_backend_failure_is_an_error_suppressed_or_not(record, suppress):
    def backend(graph, inputs):
        raise ValueError("no kernel")

    record()
    with torch._dynamo.config.patch(suppress_errors=suppress):
        if suppress:
            compiled(double, backend=backend)(X)
        else:
            with pytest.raises(Exception, match="no kernel"):
                compiled(double, backend=backend)(X)
    compile = record.spans.one("torch.compile")
    assert "no kernel" in compile.error
    assert [compile[f"torch.compile.{k}"] for k in ("outcome", "suppressed", "failed_step")] == [
        "failed",
        suppress,
        "backend_compile",
    ]
    assert compile["error.type"] == "BackendCompilerFailed"


def test_strict_export(record):
    record()
    torch.export.export(Net(), (X,), strict=True)
    compile = record.spans.one("torch.compile")
    assert (compile["torch.compile.kind"], compile["torch.compile.outcome"]) == (
        "export",
        "compiled",
    )
    assert compile in record.spans.ancestors(record.spans.one("bytecode_tracing"))


def test_compiled_autograd(record):
    record()
    with torch._dynamo.compiled_autograd._enable(compiled):
        Net()(X).sum().backward()
    found = record.spans.named("torch.compile")
    assert found.values("torch.compile.kind") == ["compiled_autograd", "forward"]
    assert all(compile_id.startswith("!") for compile_id in found.values("torch.compile.id"))


@pytest.mark.integration
def test_aot_inductor(record, tmp_path):
    program = torch.export.export(Net(1), (X,))
    record()
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "net.pt2"))
    found = record.spans
    assert found.one("torch.compile")["torch.compile.kind"] == "aot_inductor"
    assert found.one("torch.compile") in found.ancestors(found.one("AotCodeCompiler.compile"))


def test_guards_are_counted_and_timed_hot_and_cold(record):
    record()
    compiled(Net(20))(X)
    guards = record.spans.one("torch.guards.evaluate")
    (metrics,) = torch._dynamo.utils.get_compilation_metrics()
    assert int(guards["torch.guards.latency.cold"] * 1e6 + 1e-6) == metrics.guard_latency_us
    assert guards["torch.guards.latency.hot"] > 0
    by_type = dict(entry.split("=") for entry in guards["torch.guards.by_type"])
    assert by_type["TENSOR_MATCH"] == "41"
    assert sum(map(int, by_type.values())) == guards["torch.guards.count"]
    assert guards["torch.guards.by_source"][0].startswith("self.blocks=")
    assert record.spans.parent_of(guards).name == "build_guards"


def test_steps_past_the_span_cap_are_folded(record):
    record(max_spans=50)
    with torch._inductor.config.patch(force_disable_caches=True):
        torch.compile(Net(1))(X)
    found = record.spans
    trace = [span for span in found if span.trace == found.one("torch.compile").trace]
    assert len(trace) <= 50 and found.named("torch.folded") and not found.orphans()


@both_recorders
def test_earlier_compiles_are_backdated_once(record, native):
    function = compiled(double)
    function(torch.ones(2))
    (metrics,) = torch._dynamo.utils.get_compilation_metrics()
    for _ in range(2):
        record(native_tap=native, run_id="both")
        function(torch.ones(2))
        torch_otel.uninstrument()
    compile = record.spans.one("torch.compile")
    assert (compile.start, compile.end) == (
        metrics.start_time_us * 1000,
        metrics.end_time_us * 1000,
    )
    assert compile["torch.compile.backdated"] and compile["torch.compile.outcome"] == "compiled"
    regions = 2 if native or not MARKS_ONLY_FOR_PROFILERS else 0
    assert len(record.spans.named("torch.compiled_region double")) == regions
