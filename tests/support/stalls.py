"""Runs in which one rank holds up the others: simulated ones, and the records of real ones."""

from . import spans
from .simulation import Rank


def simulate(folder, collective="gloo:all_reduce", delay=0, function="forward", ranks=3):
    for number in range(ranks):
        rank = Rank(number, ranks, collective, clock_error=number * 3600 * 10**9)
        for step in range(40):
            compiles, waits = step == 30 and number == 1, step == 30 + delay and number != 1
            rank.step(compile_ms=900 * compiles, wait_ms=895 * waits, function=function)
        rank.write(folder)


def simulate_work(folder, work, ranks, stage_size=None, steps=40, between=lambda rank: 0):
    """`work(rank, step)` and `between(rank)` are milliseconds. All ranks then wait for the slowest."""
    slowest = [max(work(r, step) + between(r) for r in range(ranks)) for step in range(steps)]
    for number in range(ranks):
        rank = Rank(number, ranks)
        for step, whole in enumerate(slowest):
            own, before = work(number, step), between(number)
            rank.step(own, wait_ms=whole - own - before + 1, before_ms=before)
        rank.write(folder, stage_size and {"torch.pipeline.stage": str(number // stage_size)})


def stalled_ranks(requests):
    """On a busy machine the imports before step 0 take long enough to be told too."""
    records = spans.items(requests, "Logs", "logRecords")
    return {
        resource.get("torch.distributed.rank"): facts
        for resource, record in records
        if (facts := spans.attributes_of(record)).get("torch.stall.duration", 0) > 5
        and "torch.step.number" in facts
        and (facts["torch.step.number"] or "torch.distributed.rank" not in resource)
    }
