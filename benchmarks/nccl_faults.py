"""Plants faults at random in jobs on the NCCL-like group, and scores the report and the alerts.

The arguments are `[FAULTS [HEALTHY [SEED]]]`. It needs promtool.
"""

import collections
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from common import heading, new_jobs, row

from support import cluster, devices, prometheus, spans

FINDING = dict.fromkeys(("slow_device", "slow_input", "host_work"), "straggler")
FINDING |= {"recompile": "rank_stall", "hang": "hang"}
given = list(map(int, sys.argv[1:]))
faults, healthy, seed = given + [50, 10, 0][len(given) :]
chance, device = random.Random(seed), devices.simulated_env()


def plan(fault):
    ranks = chance.choice((2, 3))
    return {
        "fault": fault,
        "ranks": ranks,
        "culprit": chance.randrange(ranks),
        "at": chance.randrange(8, 25),
        "size": round(chance.uniform(0.6, 2), 2),
        "sync": chance.choice((1, 10, 0)),
        "model": chance.choice(("plain", "ddp", "fsdp", "overlapped")),
        "holds_gil": chance.random() < 0.5,
    }


def trial(job):
    """Whether the culprit was named by both, and whether another rank was named by either."""
    with new_jobs() as jobs:
        cluster.run(jobs, device, **job)
        findings = [finding for finding in jobs.findings() if finding["rank"] is not None]
        requests = spans.requests_in(jobs.runs)
        alerts = prometheus.firing(jobs, requests, grows=FINDING.get(job["fault"]) != "hang")
    culprit = job["culprit"] if job["fault"] in FINDING else None
    paged = {rank for _, rank in alerts} - {None}
    is_right = culprit in paged and any(
        (finding["kind"], finding["rank"]) == (FINDING[job["fault"]], culprit)
        for finding in findings
    )
    is_wrong = bool((paged | {finding["rank"] for finding in findings}) - {culprit})
    if is_wrong or (culprit is not None and not is_right):
        print(job, alerts, *(finding["message"] for finding in findings), sep="\n  ", flush=True)
    return collections.Counter(right=is_right, wrong=is_wrong)


planted = [plan(chance.choice(list(FINDING))) for _ in range(faults)]
with ThreadPoolExecutor(2) as pool:  # the jobs mostly wait for their devices
    score = sum(pool.map(trial, planted), collections.Counter())
    blamed = sum(
        result["wrong"] for result in pool.map(trial, [plan("none") for _ in range(healthy)])
    )
heading("measure", "result")
row("the report and the alerts both name the right rank", f"{score['right']} of {faults}")
row("either names a wrong rank", f"{score['wrong']} of {faults}")
row("healthy jobs in which either names a rank", f"{blamed} of {healthy}")
