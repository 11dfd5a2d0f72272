"""Which steps become spans, and the cap on one trace."""

import collections
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

import torch_otel
from support.simulation import Rank
from support.waits import outlast_everything_since
from torch_otel.core.steps.sampling import StepSampler, share_of_trace


@given(st.integers(1, 20_000), st.sampled_from([50, 200, 5000]), st.integers(1, 64))
def test_the_shares_of_one_trace_never_pass_the_cap(world_size, cap, detail_ranks):
    shares = [share_of_trace(rank, world_size, cap, detail_ranks) for rank in range(world_size)]
    used = collections.Counter()
    for share in shares:
        used[share.group] += share.spans
    assert (
        max(used.values()) <= cap and shares[0].reports_detail and min(s.spans for s in shares) >= 1
    )


def test_1024_ranks_stay_within_the_cap_and_all_report_trouble():
    ranks = [Rank(number, 1024) for number in range(1024)]
    for rank in ranks:
        rank.step(compile_ms=500)
        for number in range(1, 30):
            stalled = number == 25
            rank.step(
                compile_ms=900 * (stalled and rank.rank == 700),
                wait_ms=900 * (stalled and rank.rank != 700),
            )
    everything = [span for rank in ranks for span in rank.spans]
    assert max(collections.Counter(span.trace_id for span in everything).values()) <= 5000
    assert sum(span.name.startswith("torch.compile ") for span in everything) == 1025
    steps = [span for span in everything if span.name == "torch.step"]
    counts = collections.Counter(span.attributes["torch.step.number"] for span in steps)
    assert (counts[0], counts[5], counts[25]) == (1024, 8, 1024)
    assert len({span.trace_id for span in steps}) == len(counts)
    assert {span.parent_id for span in everything} <= {0, *(span.span_id for span in everything)}


def test_unsampled_steps_appear_when_slow_failed_or_parents(record):
    record(span_budget=0)
    tracer = TracerProvider().get_tracer("app")
    began = time.monotonic()
    for number in range(200):
        try:
            with torch_otel.step():
                if number == 50:
                    outlast_everything_since(began)
                elif number == 60:
                    raise ValueError
                elif number == 70:
                    torch_otel.span("child")(int)()
                elif number == 80:
                    tracer.start_span("foreign").end()
        except ValueError:
            pass
    steps = record.spans.named("torch.step")
    # A busy machine can make any step slow.
    kept = {
        s["torch.step.number"]
        for s in steps
        if s["torch.step.number"] <= 20 or not s["torch.step.slow"]
    }
    assert kept - {20, 60, 70, 80} == set(range(20))
    assert {50, 60, 70, 80} <= set(steps.values("torch.step.number"))
    assert record.total("torch.step.duration") == 200 and not record.spans.orphans()


@pytest.mark.parametrize(("seconds", "stride"), [(1.0, 1), (0.01, 64), (0.0001, 8192)])
def test_the_stride_is_the_power_of_two_that_meets_the_budget(seconds, stride):
    sampler = StepSampler(0.01)
    sampler.charge(4, False)
    for count in (100, 200):
        sampler.review_at = count
        sampler.note(int(seconds * 1e9), count, int(count * seconds * 1e9))
    assert sampler.stride == stride


def test_spans_past_the_cap_start_their_own_trace_with_a_link(record):
    record(max_spans=100)
    with torch_otel.step():
        for _ in range(150):
            with torch_otel.span("item"):
                pass
    found = record.spans
    step = found.one("torch.step")
    assert (
        len(found.named("item")) == 150 and sum(span.trace == step.trace for span in found) == 100
    )
    assert {tuple(span.links) for span in found if span.trace != step.trace} == {
        ((step.trace, step.id),)
    }
