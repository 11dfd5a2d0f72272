"""Plants faults at random in real gloo jobs, and scores the first finding: `[FAULTS [HEALTHY [SEED]]]`."""

import collections
import random
import sys

from common import PROGRAMS, heading, new_jobs, row

from support import spans
from support.jobs import line_of
from support.receiver import wait_for
from support.stalls import stalled_ranks

SLOW = ("input", "gc", "checkpoint", "extra_calls", "cpu_contention", "unknown")
FINDING = {"compile": "rank_stall", "crash": "interrupted", "killed": "interrupted"}
KINDS = (*SLOW, *FINDING, "straggler", "hang")
STAND_IN = ("steady_cost", None, line_of(PROGRAMS / "planted_fault.py", "work"))
given = list(map(int, sys.argv[1:]))
faults, healthy, seed = given + [50, 10, 0][len(given) :]
chance = random.Random(seed)


def findings(jobs, kind, ranks, *plant):
    wrapper = chance.choice(("ddp", "fsdp"))
    job = jobs.start_torchrun(PROGRAMS / "planted_fault.py", wrapper, kind, *plant, ranks=ranks)
    if kind == "hang":
        wait_for(lambda: len(stalled_ranks(spans.requests_in(jobs.runs))) == ranks)
    else:
        jobs.finish(job, status=None)
    # Every rank sleeps in place of a model's work, and the report rightly tells of that line.
    return [f for f in jobs.findings() if (f["kind"], f["rank"], f["location"]) != STAND_IN]


score = collections.Counter()
for _ in range(faults):
    kind, ranks = chance.choice(KINDS), chance.choice((2, 3))
    rank, step, size = chance.randrange(ranks), chance.randrange(12, 42), chance.uniform(0.6, 2)
    with new_jobs() as jobs:
        first = [
            *findings(jobs, kind, ranks, rank, step, size),
            collections.defaultdict(type(None)),
        ][0]
    told = first["reason"] if first["kind"] == "slow_steps" else first["kind"]
    is_right = (first["rank"], told) == (rank, FINDING.get(kind, kind))
    score.update(right=is_right, wrong_rank=first["rank"] not in (None, rank))
    if not is_right:
        print(
            f"missed {kind} on rank {rank} of {ranks} in step {step}: {first['message']}",
            flush=True,
        )
for _ in range(healthy):
    with new_jobs() as jobs:
        for _ in range(2):
            jobs.launch(sys.executable, "-c", "while True: pass")
        blamed = [
            f
            for f in findings(jobs, "none", chance.choice((2, 3)), 0, 0, 0)
            if f["rank"] is not None
        ]
    score.update(blamed=bool(blamed))
    for finding in blamed:
        print(f"blamed in a healthy job: {finding['message']}", flush=True)
heading("measure", "result")
row("first finding has the right rank and reason", f"{score['right']} of {faults}")
row("first finding has a wrong rank", f"{score['wrong_rank']} of {faults}")
row("healthy jobs, beside two busy processes, that blame a rank", f"{score['blamed']} of {healthy}")
