"""Cache lookups, regions and pre-graph bytecode, from the native tap and from its fallback."""

import collections
import gc
import shutil
import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_otel
from support.models import FIRST_COMPILE_LOOKS_UP, Net, both_recorders, broken, compiled, double
from support.spans import Spans
from support.waits import join

X = torch.ones(2, 4)


@both_recorders
def test_the_id_is_that_of_the_entry_that_ran(record, native):
    record(native_tap=native)
    function = compiled(double, dynamic=False)
    sizes = [2, 3, 2, 3, 3, 2]
    with torch_otel.step():
        for size in sizes:
            function(torch.ones(size))
    expected = [f"0/{size - 2}" for size in sizes]
    assert record.spans.named("torch.compiled_region double").values("torch.compile.id") == expected
    hits = record.spans.having("torch.cache_lookup.result", "hit")
    assert hits.values("torch.compile.id") == (expected[2:] if native else [])
    assert record.lookups() == {"hit": 4, "miss": 1 + FIRST_COMPILE_LOOKS_UP, "eager": 0}


@both_recorders
def test_regions_nest_across_a_graph_break_in_a_small_trace_of_their_own(record, native):
    function = compiled(broken)
    record(native_tap=native)
    function(X)
    function(X)
    last = record.spans.named("torch.compiled_call")[-1]
    found = Spans(span for span in record.spans if span.trace == last.trace)
    lookup = "torch.cache_lookup broken"
    expected = f"""torch.compiled_call broken
  {lookup}
  torch.compiled_region broken
    torch.pregraph_bytecode
    {lookup}
    torch.compiled_region broken
      torch.pregraph_bytecode"""
    expected = "\n".join(line for line in expected.splitlines() if native or lookup not in line)
    assert found.tree() == expected
    assert found.named("torch.compiled_region").values("torch.compile.id") == ["0/0", "1/0"]


@both_recorders
def test_an_id_that_reset_frees_gets_its_new_functions_name(record, native):
    record(native_tap=native)
    compiled(double)(X)
    torch._dynamo.reset()
    compiled(Net())(X)
    regions = record.spans.named("torch.compiled_region")
    assert regions.values("code.function.name") == ["double", "Net.forward"]
    assert regions.values("torch.compile.id") == ["0/0", "0/0"]


@both_recorders
def test_every_call_is_counted_and_few_become_spans(record, native):
    record(native_tap=native, span_budget=0)
    function = compiled(double)
    for _ in range(3000):
        function(X)
    assert (
        record.total("torch.compiled_region.calls")
        == record.total("torch.pregraph_bytecode.duration")
        == 3000
    )
    assert record.lookups()["hit"] == 2999
    assert len(record.spans.named("torch.compiled_region")) == 10


@both_recorders
def test_a_step_keeps_its_first_hundred_calls_and_folds_the_rest(record, native):
    record(native_tap=native)
    function = compiled(double)
    with torch_otel.step():
        for _ in range(1000):
            function(X)
    found = record.spans
    fold = found.one("torch.folded")
    assert (len(found.named("torch.compiled_region")), fold["torch.folded.count"]) == (100, 900)
    assert 0 < fold["torch.folded.duration_ns"] <= fold.end - fold.start
    assert fold.parent == found.one("torch.step").id


def on_threads(function):
    threads = [threading.Thread(target=lambda: [function(X) for _ in range(5)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        join(thread)


@both_recorders
def test_calls_on_other_threads(record, native):
    record(native_tap=native, span_budget=1)
    function = compiled(double)
    function(X)
    on_threads(function)
    assert record.lookups()["hit"] == 15
    assert len(set(record.spans.named("torch.compiled_call").values("thread.id"))) == 4


def checkpointed():
    inner = compiled(Net())
    return lambda: (
        checkpoint(inner, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    )


def checkpointed_reentrant():
    inner = compiled(Net())
    return lambda: (
        checkpoint(inner, X.clone().requires_grad_(), use_reentrant=True).sum().backward()
    )


def with_backward_hook():
    hook = compiled(double)

    def work():
        x = X.clone().requires_grad_()
        y = x * 3
        y.register_hook(hook)
        y.sum().backward()
        hook(X)

    return work


def with_compiled_autograd():
    model = compiled(Net(), backend="aot_eager")

    def work():
        with torch._dynamo.compiled_autograd._enable(compiled):
            model(X).sum().backward()

    return work


def nested():
    inner = torch.compiler.disable(lambda x, call=compiled(broken): call(x))  # noqa: B008
    outer = compiled(lambda x: inner(x.cos()).sin())
    return lambda: outer(X)


def with_backward_inside():
    model = Net()
    train = compiled(lambda x: (model(x).sum().backward(), x + 1)[1])
    return lambda: train(X)


@pytest.mark.parametrize(
    "workload",
    [
        checkpointed,
        checkpointed_reentrant,
        with_backward_hook,
        with_compiled_autograd,
        nested,
        with_backward_inside,
    ],
)
@pytest.mark.parametrize("on_thread", [False, True])
def test_counts_equal_kinetos(record, workload, on_thread):
    work, seen = workload(), collections.Counter()

    def profile():
        with torch.profiler.profile() as profiler:
            for _ in range(5):
                work()
        seen.update(event.name.partition(":")[0] for event in profiler.events())

    record(run_id="warm-up")
    for _ in range(3):
        work()
    torch_otel.uninstrument()
    shutil.rmtree(record.folder)
    record()
    if on_thread:
        thread = threading.Thread(target=profile)
        thread.start()
        join(thread)
    else:
        profile()
    assert sum(record.lookups().values()) == seen["TorchDynamo Cache Lookup"] > 0
    assert record.total("torch.compiled_region.calls") == seen["Torch-Compiled Region"]
    assert record.total("torch.pregraph_bytecode.duration") == seen["Pregraph bytecode"]


def test_a_compile_inside_a_compile_does_not_lose_the_region_after_it(record):
    def backend(graph, inputs):
        with torch._guards.tracing(None), torch._guards.compile_context(None):
            compiled(double)(X)
        return graph

    def add_one(x):
        return x + 1

    record()
    compiled(add_one, backend=backend)(X)
    found = record.spans
    outer, inner = found.named("torch.compile")
    assert inner["code.function.name"] == "double" and outer in found.ancestors(inner)
    assert [span["torch.compile.outcome"] for span in (outer, inner)] == ["compiled"] * 2
    after = found.named("torch.compiled_region")[-1]
    assert after["torch.compile.id"] == outer["torch.compile.id"] and after.start >= outer.end
    assert (
        record.total(
            "torch.compiled_region.calls", {"code.function.name": outer["code.function.name"]}
        )
        == 1
    )


@both_recorders
@pytest.mark.parametrize("style", ["with", "start", "schedule"])
def test_a_users_profiler_still_gets_its_events(record, native, style):
    record(native_tap=native)
    function = compiled(double)
    function(X)
    schedule = (
        torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        if style == "schedule"
        else None
    )
    profiler = torch.profiler.profile(schedule=schedule)
    (profiler.__enter__ if style == "with" else profiler.start)()
    for _ in range(5 if schedule else 3):
        with torch_otel.span("mine"):
            function(X)
        profiler.step()
    profiler.stop()
    names = collections.Counter(event.name for event in profiler.events())
    wanted = ("TorchDynamo Cache Lookup", "Torch-Compiled Region: 0/0", "Pregraph bytecode", "mine")
    assert [names[name] for name in wanted] == [3, 3, 3, 3]


@both_recorders
def test_uninstrument_and_instrument_in_the_middle_of_a_call(record, native):
    utils = torch._dynamo.utils
    record(native_tap=native)
    token = utils.record_pregraph_bytecode_enter()
    torch_otel.uninstrument()
    utils.record_pregraph_bytecode_exit(token)
    token = utils.record_pregraph_bytecode_enter()
    record(native_tap=native)
    utils.record_pregraph_bytecode_exit(token)
    stop = torch.compiler.disable(torch_otel.uninstrument)
    assert compiled(lambda x: (x + 1, stop(), x * 2)[2])(X).equal(X * 2)


@both_recorders
def test_an_exception_in_a_region_passes_and_keeps_nothing_alive(record, native):
    record(native_tap=native)
    function = compiled(lambda x, index: x[index])
    function(X, torch.tensor([0]))
    x = X.clone()
    reference = weakref.ref(x)
    with pytest.raises(IndexError):
        function(x, torch.tensor([9]))
    function(X, torch.tensor([0]))
    del x
    gc.collect()
    assert reference() is None and record.total("torch.compiled_region.calls") == 3
