"""Live Kineto windows."""

import asyncio
import collections
import os
import threading
import time

import psutil
import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider

import torch_otel
from support.models import both_recorders, compiled, double
from support.receiver import wait_for
from support.waits import join, outlast_everything_since, read_line
from torch_otel.adapters.profile import on_demand
from torch_otel.adapters.profile.adapter import Profiles
from torch_otel.core import active

X = torch.ones(2, 4)
CATEGORY = "torch.kineto.category"


def sine(x):
    """One operator that calls no other, in every version of torch."""
    return x.sin()


def profiled_steps(found):
    traces = {span.trace for span in found.named("aten::neg")}
    return [span["torch.step.number"] for span in found.named("torch.step") if span.trace in traces]


@both_recorders
def test_dynamos_events_appear_once_with_operators_inside(record, native):
    record(native_tap=native)
    function = compiled(sine)
    function(X)
    with torch_otel.step(), torch_otel.profile(record_shapes=True):
        with torch_otel.span("inner"), torch.profiler.record_function("range"):
            function(X)
        X.neg()
    found = record.spans
    step = found.one("torch.step")
    assert found.tree(lambda s: s.trace == step.trace).splitlines() == [
        "torch.step",
        "  inner",
        "    range",
        "      torch.cache_lookup sine",
        "      torch.compiled_region sine",
        "        torch.pregraph_bytecode",
        "        aten::sin",
        "  aten::neg",
    ]
    assert found.one("aten::neg")["torch.kineto.input_shapes"] == "[[2,4]]"
    assert (
        found.having(CATEGORY, "cpu_op").one("torch.cache_lookup")["torch.cache_lookup.result"]
        == "hit"
    )
    assert record.total("torch.compiled_region.calls") == 2


def test_a_compile_and_eager_calls_inside_a_window(record):
    record()
    function = compiled(double, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        function(X)
        with torch_otel.step(), torch_otel.profile():
            for size in (3, 3, 4, 4):
                function(torch.ones(size))
    found = record.spans
    lookups = [
        s for s in found.named("torch.cache_lookup") if s.trace == found.one("torch.step").trace
    ]
    assert [s["torch.cache_lookup.result"] for s in lookups] == ["miss", "hit", "miss", "eager"]
    assert len(found.named("bytecode_tracing")) == 2 and not [
        s for s in found if "dynamo_timed" in s.name
    ]


def test_a_window_outside_any_span_and_an_exporter_in_the_process(torch_otel_spans):
    with torch_otel.profile():
        X.neg()
    assert torch_otel_spans.tree() == "torch.profile\n  aten::neg"


def test_backward_links_to_forward(record):
    record()
    with torch_otel.profile():
        X.clone().requires_grad_().exp().sum().backward()
    forward = record.spans.one("aten::exp")
    assert record.spans.one("ExpBackward0").links == [(forward.trace, forward.id)]


@pytest.mark.parametrize("way", ["threads", "tasks", "to_thread"])
def test_two_requests_in_one_window_get_their_own_operators(record, way):
    record()
    tracer = TracerProvider().get_tracer("app")
    operators = {"a": X.sin, "b": X.cos}
    parents, turn = {}, threading.Barrier(3)

    def on_thread(name):
        with tracer.start_as_current_span(name) as span:
            parents[name] = f"{span.context.span_id:016x}"
            turn.wait(60)  # the span is open before the window is
            turn.wait(60)
            for _ in range(3):
                operators[name]()

    async def in_task(name):
        with tracer.start_as_current_span(name) as span:
            parents[name] = f"{span.context.span_id:016x}"
            for _ in range(3):
                await (asyncio.sleep(0) if way == "tasks" else asyncio.to_thread(operators[name]))
                if way == "tasks":
                    operators[name]()

    async def both():
        await asyncio.gather(*map(in_task, "ab"))

    threads = [
        threading.Thread(target=on_thread, args=(name,)) for name in "ab" if way == "threads"
    ]
    for thread in threads:
        thread.start()
    if threads:
        turn.wait(60)
    with torch_otel.profile():
        turn.wait(60) if threads else asyncio.run(asyncio.wait_for(both(), 120))
        for thread in threads:
            join(thread)
    found = record.spans
    assert [s.parent for s in found.named("aten::sin")] == [parents["a"]] * 3
    assert [s.parent for s in found.named("aten::cos")] == [parents["b"]] * 3


def test_trace_handler_with_the_users_schedule(record, tmp_path):
    record()
    function = compiled(double)
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=torch_otel.trace_handler(tmp_path / "kept")
    ) as profiler:
        for _ in range(8):
            with torch_otel.step():
                function(X).neg()
            profiler.step()
    found = record.spans
    assert profiled_steps(found) == [2, 3, 6, 7]
    assert len(found.named("torch.compiled_region")) == len(found.named("torch.step")) == 8
    assert len(os.listdir(tmp_path / "kept")) == 2


def run_steps(count, work=X.neg):
    for _ in range(count):
        with torch_otel.step():
            work()


def test_a_window_every_n_steps_skips_warm_up(record):
    record(profile_every=15, profile_steps=2)
    run_steps(50)
    assert profiled_steps(record.spans) == [30, 31, 45, 46]


def test_a_window_is_bounded_in_seconds(record):
    record(profile_every=20, profile_steps=10, profile_seconds=1)
    run_steps(20)
    with torch_otel.step():
        X.neg()
        wait_for(lambda: active.session.adapter(Profiles).windows.window.overdue_since)
    run_steps(4)
    assert profiled_steps(record.spans) == [20]


def test_a_window_stops_collecting_in_a_step_that_does_not_end(record):
    record(profile_every=20, profile_seconds=0.01)
    run_steps(20)
    with torch_otel.step():
        wait_for(lambda: active.session.adapter(Profiles).windows.window.overdue_since)
        X.sin()
        X.cos()
    assert not record.spans.named("aten::cos") and not torch.autograd._profiler_enabled()


def test_a_window_whose_thread_has_exited_is_given_up(record):
    record(profile_every=20, profile_steps=2, profile_seconds=0.5)
    run_steps(20)
    thread = threading.Thread(target=run_steps, args=(1,))
    thread.start()
    join(thread)
    wait_for(lambda: active.session.adapter(Profiles).windows.window is None)
    run_steps(21)
    assert 40 in profiled_steps(record.spans)


def test_a_slow_step_starts_one_window(record):
    record(profile_slow_steps=True, span_budget=1)
    for _ in range(2):
        began = time.monotonic()
        run_steps(25)
        with torch_otel.step():
            X.neg()
            outlast_everything_since(began)
    run_steps(2)
    found = record.spans
    # A busy machine can make other steps slow too. The first after warm-up starts the window.
    slow = found.having("torch.step.slow", True).values("torch.step.number")
    assert {25, 51} <= set(slow)
    assert profiled_steps(found) == [min(number for number in slow if number >= 20) + 1]


def test_we_start_no_window_inside_a_users_profiler(record):
    record()
    with torch.profiler.profile() as profiler, torch_otel.profile():
        X.neg()
    assert [event.name for event in profiler.events()] == ["aten::neg"]
    assert record.spans == []


@pytest.mark.parametrize("other_thread", [False, True])
def test_a_users_profiler_that_starts_during_ours_loses_nothing(record, other_thread):
    record()
    names, started, ours_ended = [], threading.Event(), threading.Event()

    def theirs():
        with torch.profiler.profile() as profiler:
            X.sin()
            started.set()
            if other_thread:
                assert ours_ended.wait(60)
            X.cos()
        profiler.export_chrome_trace("theirs.json")
        names.extend(event.name for event in profiler.events())

    thread = threading.Thread(target=theirs)
    with torch_otel.profile():
        X.neg()
        if other_thread:
            thread.start()
            assert started.wait(60)
        else:
            theirs()
    ours_ended.set()
    if other_thread:
        join(thread)
    with torch_otel.profile():
        X.tan()
    assert names == ["aten::sin", "aten::cos"]
    with open("theirs.json") as file:
        assert "aten::cos" in file.read()
    assert [s.name for s in record.spans.having(CATEGORY, "cpu_op")] == ["aten::neg"] * (
        not other_thread
    ) + ["aten::tan"]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("steps", [True, False], ids=["training", "serving"])
def test_a_window_on_demand(jobs, steps):
    job = jobs.start("profile/until_stopped.py", steps)
    read_line(job.stdout)
    assert str(job.pid) in jobs.cli("profile", "--list").stdout
    assert "profiling" in jobs.cli("profile", "--steps", 2, "--seconds", 100 if steps else 1).stdout
    assert psutil.Process(job.pid).net_connections() == []
    (private,) = (jobs.folder / "tmp").glob("torch-otel-*")
    assert private.stat().st_mode & 0o777 == 0o700
    wait_for(lambda: jobs.spans.named("aten::neg"))
    (jobs.folder / "stop").touch()
    jobs.finish(job)
    found = jobs.spans
    parents = collections.Counter(found.parent_of(s).name for s in found.named("aten::neg"))
    assert parents == {"torch.step": 2} if steps else set(parents) == {"request"}
    assert "no such instrumented job" in jobs.cli("profile", status=2).stderr


def test_windows_in_a_row_leave_no_files(record):
    record()
    for _ in range(20):
        with torch_otel.step(), torch_otel.profile():
            X.neg()
    assert len(record.spans.named("aten::neg")) == 20
    assert os.listdir(on_demand.Mailbox().folder) == ["job.json"]


def test_a_large_window_is_folded_to_the_cap(record):
    record(max_spans=200)
    with torch_otel.step(), torch_otel.profile():
        for _ in range(1000):
            X.neg()
    found = record.spans
    assert len(found) <= 200 and not found.orphans()
    assert sum(s.get("torch.kineto.count", 1) for s in found.having(CATEGORY, "cpu_op")) == 1000


@pytest.mark.parametrize(
    "case",
    [
        "span_across_the_users_cycles",
        "ranges_across_our_windows",
        "optimizer_inside_backward",
        "fork_inside_a_window",
    ],
)
def test_profilers_that_come_and_go_crash_nothing(jobs, case):
    # This allocator setting unmaps freed events, so that touching them crashes at once.
    jobs.run("profile/around_profilers.py", case, env={"MALLOC_MMAP_THRESHOLD_": "4096"})
    assert not jobs.spans.orphans()
