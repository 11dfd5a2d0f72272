"""Nothing that a program does by habit makes the span rate unbounded."""

import contextlib
import threading

import pytest
import torch
from opentelemetry import trace

import torch_otel
from support.models import MARKS_ONLY_FOR_PROFILERS, both_recorders, compiled, double
from support.simulation import Rank
from support.waits import join

X = torch.ones(2)


def a_span():
    with torch_otel.span("load"):
        pass


def a_failure():
    raise LookupError


HABITS = {
    "a span": a_span,
    "log correlation": lambda: trace.get_current_span().get_span_context(),
    "a failure": a_failure,
}


@both_recorders
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_keeps_the_step_and_not_its_calls(record, habit, native):
    if MARKS_ONLY_FOR_PROFILERS and not native:
        pytest.skip("the fallback does not see a region that was compiled before instrument()")
    function = compiled(double)
    function(X)
    record(span_budget=0, native_tap=native)
    for _ in range(200):
        with contextlib.suppress(LookupError), torch_otel.step():
            for _ in range(50):
                function(X)
            HABITS[habit]()
    found = record.spans
    steps = found.named("torch.step")
    detailed = steps.having("torch.step.has_detail", True)
    assert len(steps) == 200 and len(found.named("load")) == 200 * (habit == "a span")
    # The first 20, and what the allowance for slow and failed steps buys.
    assert detailed[:20] == steps[:20] and len(detailed) < 40
    assert len(found.named("torch.compiled_region")) == 50 * len(detailed)
    assert record.total("torch.compiled_region.calls") == 10_000 and not found.orphans()


NUMBERINGS = {
    "in order": lambda i: i,
    "tokens seen": lambda i: i * 4096,
    "odd": lambda i: 2 * i + 1,
    "always the same": lambda i: 0,
}


def kept_steps(rank):
    return [span for span in rank.spans if span.name == "torch.step"]


@pytest.mark.parametrize("numbering", NUMBERINGS)
def test_any_numbering_gets_its_share_and_ranks_agree(numbering):
    often, seldom = Rank(0, 2), Rank(1, 2, budget=0.0025)
    for rank in (often, seldom):
        for index in range(6400):
            rank.step(milliseconds=10, number=NUMBERINGS[numbering](index))
    assert (often.steps.sampler.stride, seldom.steps.sampler.stride) == (64, 256)
    assert 70 < len(kept_steps(often)) - 20 < 130
    assert {s.trace_id for s in kept_steps(seldom)} < {s.trace_id for s in kept_steps(often)}


def test_slow_steps_are_capped_and_one_that_stands_out_is_still_kept():
    rank = Rank(0, 1, budget=0)
    for index in range(3000):
        rank.step(milliseconds=500 if index == 2000 else 30 if index % 3 == 2 else 10)
    slow = [span for span in kept_steps(rank) if span.attributes["torch.step.slow"]]
    # Of 1,000 in 50 s: those among the first 20 steps, 20 at once, and then one a second.
    assert 65 < len(slow) < 80
    assert 2000 in [span.attributes["torch.step.number"] for span in slow]


@both_recorders
def test_a_step_on_another_thread_does_not_lift_the_budget(record, native):
    record(span_budget=0, native_tap=native)
    function = compiled(double)
    thread = threading.Thread(target=lambda: [function(X) for _ in range(500)])
    with torch_otel.step():
        thread.start()
        join(thread)
    assert len(record.spans.named("torch.compiled_region")) == 10
