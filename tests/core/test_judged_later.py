"""Past the first steps, steps and their spans wait to be judged in batches, and nothing else differs."""

import asyncio
import contextlib
import contextvars
import gc
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import torch_otel
from support.models import compiled, double
from torch_otel.core import active

X = torch.ones(2)
FIRST = 50


@pytest.fixture(params=[True, False], ids=["native", "fallback"])
def is_native(request):
    return request.param


def empty_step(number=None):
    with torch_otel.step(number):
        pass


@pytest.fixture
def steady(record, is_native):
    """Starts a session, takes its first steps, and fixes what would depend on the machine's speed."""

    def start(take_step=empty_step, stride=0):
        record(native_tap=is_native)
        for _ in range(FIRST):
            take_step()
        sampler = active.session.services.steps.sampler
        sampler.review_at = sampler.slow_from = sampler.keep_from = sys.maxsize
        sampler.stride = stride
        active.session.services.steps.judge._room = 32
        return sampler

    return start


def later_steps(record):
    return [s for s in record.spans.named("torch.step") if s["torch.step.number"] >= FIRST]


def numbers(steps):
    return [step["torch.step.number"] for step in steps]


@pytest.mark.parametrize("automatic", [False, True], ids=["explicit", "automatic"])
def test_the_same_steps_are_kept_and_all_are_counted(record, steady, automatic):
    optimizers = []

    def take_step():
        if automatic:
            optimizers[:] = optimizers or [torch.optim.SGD([torch.ones(1, requires_grad=True)])]
        optimizers[0].step() if automatic else empty_step()

    steady(take_step, stride=8)
    for _ in range(400):
        take_step()
    wanted = [n for n in range(FIRST, FIRST + 400) if not (hash((n, 0)) >> 32) % 8]
    assert numbers(later_steps(record)) == wanted
    assert record.total("torch.step.duration") == FIRST + 400


def fail():
    raise LookupError


def open_span():
    with torch_otel.span("inner"):
        pass


REASONS = {
    "a failure": fail,
    "a span": open_span,
    "its ids": lambda: trace.get_current_span().get_span_context(),
    "a compile": lambda: compiled(double)(X),
}


@pytest.mark.parametrize("reason", REASONS)
def test_a_step_is_kept_for_a_reason(record, steady, reason):
    steady()
    empty_step()
    with contextlib.suppress(LookupError), torch_otel.step():
        trace.get_current_span().set_attribute("loss", 1)
        REASONS[reason]()
    empty_step()
    (kept,) = later_steps(record)
    assert (kept["torch.step.number"], kept["loss"]) == (FIRST + 1, 1)
    assert not record.spans.orphans() and not context.get_current()


def test_a_slow_step_and_a_first_call_keep_their_step(record, steady):
    function, sampler = compiled(double), steady()
    function(X)
    with torch_otel.step():
        function(X)
    empty_step()
    sampler.slow_from = sampler.keep_from = 10**7
    with torch_otel.step():
        time.sleep(0.011)
    first_call, slow = later_steps(record)
    assert record.spans.children(first_call).named("torch.compiled_region")
    assert (slow["torch.step.number"], slow["torch.step.slow"]) == (FIRST + 2, True)


def test_numbers_go_on_from_the_last_and_a_new_start_is_a_new_epoch(record, steady):
    steady()
    for number in (70, None, 60, None, 2**63 - 1, None, 2**64 + 80):
        empty_step(number)
    with torch_otel.step():
        open_span()
    (kept,) = later_steps(record)
    assert (kept["torch.step.number"], kept["torch.step.epoch"]) == (81, 2)


def test_the_time_of_steps_that_were_not_kept_is_in_the_totals(record, steady):
    class Slow:
        def __len__(self):
            return 40

        def __getitem__(self, _):
            return time.sleep(0.003) or 0

    steady()
    batches, began = iter(torch.utils.data.DataLoader(Slow())), time.monotonic()
    for _ in range(40):
        with torch_otel.step():
            next(batches)
    elapsed = time.monotonic() - began
    waited = record.total("torch.step.time", {"category": "input"})
    assert 0.12 <= waited <= elapsed
    assert record.total("torch.step.time") >= 0.12 and not later_steps(record)


def test_contexts_are_kept_and_given_back(record, steady):
    steady()
    token = context.attach(baggage.set_baggage("user", "7"))
    with torch_otel.span("epoch"):
        before = context.get_current()
        for _ in range(3):
            with torch_otel.step():
                assert baggage.get_baggage("user") == "7" and context.get_current() is not before
            assert context.get_current() is before
        with torch_otel.step(), torch_otel.step():
            open_span()
    context.detach(token)
    assert record.spans.tree().endswith("epoch\n  torch.step\n    torch.step\n      inner")


def test_steps_that_are_left_out_of_order_or_elsewhere(record, steady):
    steady()

    def stream(scope):
        with scope:
            yield

    for scopes in ([torch_otel.step(), torch_otel.step()], [torch_otel.step()] * 2):
        first, second = map(stream, scopes)
        next(first), next(second), next(first, None), next(second, None)
        assert not context.get_current()
    elsewhere = stream(torch_otel.step())
    contextvars.copy_context().run(next, elsewhere)
    next(elsewhere, None)
    assert record.total("torch.step.duration") == FIRST + 5
    assert not context.get_current() and not active.session.services.steps.open


def test_many_tasks_and_threads_lose_no_step(record, steady):
    steady()

    @torch_otel.step()
    async def request():
        own = trace.get_current_span()
        await asyncio.sleep(0)
        assert trace.get_current_span() is own

    async def serve():
        await asyncio.gather(*(request() for _ in range(100)))  # more than the tap can show

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: [empty_step() for _ in range(2000)], range(3)))
    asyncio.run(serve())
    assert record.total("torch.step.duration") == FIRST + 6100
    assert not active.session.services.steps.open


def test_a_scope_outlives_its_session(record, steady):
    steady()
    scope = torch_otel.step()
    with scope:
        torch_otel.uninstrument()
    with pickle.loads(pickle.dumps(scope)), scope:
        assert not context.get_current()
    assert record.total("torch.step.duration") == FIRST + 1
    record(native_tap=False)
    with scope:
        assert context.get_current()


def test_waiting_spans_are_exported_as_any_other(record, steady):
    steady()
    attributes = {"rows": 3, "rate": 0.5, "is_last": True, "split": "train"}
    for _ in range(20):
        with torch_otel.step(), torch_otel.span("outer", attributes):
            open_span()
            trace.get_current_span().set_attribute("loss", torch.tensor(2.0))
    with torch_otel.step(), torch_otel.span("é" * 600, {"nan": float("nan"), "none": None}):
        pass
    found, (*usual, other) = record.spans, later_steps(record)
    assert numbers(usual) == list(range(FIRST, FIRST + 20)) and not found.orphans()
    ids = active.session.services.steps.identity.ids
    for step in usual:
        (outer,) = found.children(step)
        (inner,) = found.children(outer)
        assert step.start <= outer.start <= inner.start <= inner.end <= outer.end <= step.end
        assert (outer.name, outer.attributes) == ("outer", {**attributes, "loss": 2.0})
        assert {step.trace, inner.trace} == {f"{ids.trace_id(0, step['torch.step.number']):032x}"}
        untimed = [
            key for key in step.attributes if not key.endswith(("number", "gc", "tion", "before"))
        ]
        assert step.attributes.keys() == other.attributes.keys()
        assert [step[key] for key in untimed] == [other[key] for key in untimed]
    (cleaned,) = found.children(other)
    assert (cleaned.name, cleaned.attributes) == ("é" * 512, {"nan": "nan"})


def test_a_step_with_a_waiting_span_has_the_times_that_are_in_the_totals(record, steady):
    steady()
    before = record.total("torch.step.time", {"category": "input"})
    for _ in range(5):
        with torch_otel.step(), torch_otel.span("load"):
            list(torch.utils.data.DataLoader(range(50)))
            gc.collect(0)
    on_spans = sum(step.attributes.get("torch.step.time.input", 0) for step in later_steps(record))
    assert before + on_spans == pytest.approx(
        record.total("torch.step.time", {"category": "input"})
    )
    assert on_spans > 0


def test_a_waiting_span_is_the_parent_of_what_comes_in_it_or_after_it(record, steady, is_native):
    steady()
    with torch_otel.step(), torch_otel.span("request"):
        later = contextvars.copy_context()
    later.run(open_span)
    with torch_otel.step():
        with torch_otel.span("a"), torch_otel.span("b"), torch.profiler.record_function("range"):
            pass
        with torch_otel.span("c"):
            compiled(double)(X)
    with contextlib.suppress(LookupError), torch_otel.step(), torch_otel.span("failing"):
        fail()
    with torch_otel.step(), torch_otel.span("last"):
        torch_otel.uninstrument()
    found = record.spans
    assert not found.orphans() and len({span.id for span in found}) == len(found)
    assert [s.name for s in found.ancestors(found.one("inner"))] == ["request", "torch.step"]
    assert found.parent_of(found.one("torch.compile")).name == "c"
    assert [found.parent_of(s).name for s in found.named("range")] == ["b"] * is_native
    assert found.one("failing").error and found.one("last")["torch_otel.unfinished"]
    assert not found.having("torch_otel.interrupted", True)


def test_an_export_in_a_later_step_records_no_span(record, steady):
    class WithSpan(torch.nn.Module):
        def forward(self, x):
            with torch_otel.span("inside"):
                return x + 1

    steady()
    with torch_otel.step():
        torch.export.export(WithSpan(), (X,), strict=False)
    assert not record.spans.named("inside")


@pytest.mark.parametrize("steps", ["explicit", "automatic"])
def test_waiting_spans_outlive_a_kill_and_a_fork(jobs, is_native, steps):
    variables = {"TORCH_OTEL_NATIVE_TAP": str(is_native)}
    jobs.run("core/killed_in_span.py", steps, env=variables, status=-9)
    found = jobs.spans
    assert len(found.named("load")) == 101 and not found.orphans()
    assert len({span.id for span in found}) == len(found)
    work, step = found.ancestors(found.one("in the child"))
    assert found.having("torch_otel.interrupted", True) == [step, work]
    assert (work.name, step["torch.step.number"]) == ("work", 100)


def test_a_step_that_an_inner_one_scheduled_is_not_under_the_outer(record, steady):
    steady()
    with torch_otel.step():
        with torch_otel.step():
            later = contextvars.copy_context()
        later.run(torch_otel.step()(open_span))
    assert [step.parent for step in later_steps(record)] == [""]


@pytest.mark.parametrize("value", [0, -1, 2**15, 1 - 2**63, 2**63 - 2, -0.0, "é", ["a"], [1.5]])
def test_any_clean_value_arrives_from_a_waiting_span(record, steady, value):
    steady()
    with torch_otel.step(-5), torch_otel.span("work"):
        trace.get_current_span().set_attribute("value", value)
    span = record.spans.one("work")
    assert (span["value"], record.spans.parent_of(span)["torch.step.number"]) == (value, -5)


def test_more_spans_than_the_log_has_room_for_all_outlive_a_kill(jobs):
    program = """import os, torch_otel
torch_otel.instrument(span_budget=0)
for number in range(70):
    with torch_otel.step():
        for size in (1, 8000, 8000, 1) if number % 7 == 0 else (1,):
            with torch_otel.span("work", {"padding": "x" * size}): pass
os.kill(os.getpid(), 9)"""
    jobs.python("-c", program, status=-9)
    found = jobs.spans
    assert len({span.id for span in found.named("work")}) == len(found.named("work")) == 100
    assert len(found.named("torch.step")) == 70 and not found.orphans()
    assert not any(span.error for span in found.named("work") + found.named("torch.step"))


def test_an_apps_provider_has_every_span_once_the_app_shuts_it_down(is_native):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    torch_otel.instrument(tracer_provider=provider, span_budget=0, native_tap=is_native)
    for _ in range(FIRST + 3):
        with torch_otel.step():
            open_span()
    provider.shutdown()
    assert [span.name for span in exporter.get_finished_spans()].count("inner") == FIRST + 3
