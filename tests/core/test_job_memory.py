"""Nothing of ours keeps the program's objects, or our own finished ones, alive."""

import asyncio
import contextlib
import gc
import sys
import threading
import weakref

import pytest
import torch
from opentelemetry import context, trace

import torch_otel
from support.models import both_recorders, compiled, double


def alive(references):
    assert torch_otel.flush(120)
    gc.collect()
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("budget", [0, 1])
@pytest.mark.parametrize("inner", ["nothing", "a span"])
def test_a_step_that_schedules_the_next_keeps_no_earlier_one(record, budget, inner):
    record(span_budget=budget)
    steps, living = [], []

    async def tick(done):
        with torch_otel.step():
            steps.append(weakref.ref(trace.get_current_span()))
            if len(steps) == 300:
                living.append(alive(steps))
                done.set()
            elif inner == "a span":
                with torch_otel.span("schedule"):
                    asyncio.ensure_future(tick(done))  # noqa: RUF006
            else:
                asyncio.ensure_future(tick(done))  # noqa: RUF006

    async def main():
        await tick(done := asyncio.Event())
        await asyncio.wait_for(done.wait(), 120)

    asyncio.run(main())
    assert living[0] <= 2 and not record.spans.orphans()
    if inner == "nothing":
        assert {step.parent for step in record.spans} == {""}


@both_recorders
def test_a_finished_step_and_its_context_are_let_go(record, native):
    record(native_tap=native)
    function, references = compiled(double), []

    def request():
        context.attach(context.set_value("batch", batch := torch.ones(2)))
        with torch_otel.step():
            function(batch)
            references.extend(map(weakref.ref, (batch, trace.get_current_span())))
        function(batch)

    function(torch.ones(2))
    thread = threading.Thread(target=request)
    thread.start()
    thread.join(120)
    del thread  # from Python 3.14, it holds its context
    assert len(references) == 2 and alive(references) == 0


class Backend:
    def __call__(self, graph, inputs):
        return graph.forward


@both_recorders
def test_a_backend_past_the_recompile_limit_is_let_go(record, native):
    record(native_tap=native)
    backend = Backend()
    function = torch.compile(lambda x, word: x * len(word), backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in range(5):
            function(torch.ones(2), "a" * length)
    reference = weakref.ref(backend)
    del backend, function
    torch._dynamo.reset()
    assert record.lookups()["eager"] == 2 and alive([reference]) == 0


def lines_run_to_unwind(depth):
    count = 0

    def counter(frame, event, _):
        nonlocal count
        count += 1
        return counter

    def descend(left):
        with torch_otel.span("level"):
            if not left:
                sys.settrace(counter)
                raise ValueError
            descend(left - 1)

    with pytest.raises(ValueError):
        descend(depth)
    sys.settrace(None)
    return count


def test_unwinding_through_spans_is_linear_in_their_number(record):
    record()
    short, medium, long = map(lines_run_to_unwind, (250, 450, 650))
    assert long - medium < 1.05 * (medium - short)
    assert "raise ValueError" in record.spans[-1].events[0][1]["exception.stacktrace"]


def test_reaching_the_recursion_limit_leaves_nothing_open(jobs):
    result = jobs.run("host/deep_recursion.py")
    depth, limit = map(int, result.stdout.split())
    assert depth > limit - 30 and result.stderr == ""
    assert not jobs.spans.having("torch_otel.interrupted", True) and not jobs.spans.orphans()
    assert jobs.spans.one("afterwards").parent == "" and len(jobs.spans) > limit - 50


def test_an_open_span_does_not_hold_the_locals_of_the_function_that_opened_it(record):
    def set_up(stack):
        checkpoint = torch.ones(2)
        stack.enter_context(torch_otel.span("run"))
        return weakref.ref(checkpoint)

    record()
    with contextlib.ExitStack() as stack:
        assert alive([set_up(stack)]) == 0


def unused(x):
    x  # noqa: B018


@both_recorders
@pytest.mark.parametrize("function", [unused, double])
def test_an_input_is_freed_after_a_compile_without_a_collection(record, native, function):
    record(native_tap=native)
    run = compiled(function)
    gc.disable()
    try:
        for rows in (2, 3):
            batch = torch.ones(rows)
            run(batch)
            reference = weakref.ref(batch)
            del batch
            assert reference() is None
    finally:
        gc.enable()
