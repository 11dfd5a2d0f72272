"""Runs programs/device/cluster.py, on NCCL or on its like."""

import time

from . import spans
from .receiver import wait_for

PROGRAM = "device/cluster.py"
HANGS = ("hang", "hang_with_gil", "hang_between_steps", "checkpoint", "stuck_kernel")


def _have_all_stopped(jobs, ranks, step):
    """Each has said so after its flight recorder could be read, and not in its start-up."""
    requests = spans.requests_in(jobs.runs)
    latest, reached = {}, -1
    for resource, record in spans.items(requests, "Logs", "logRecords"):
        if "torch.stall.activity" in (facts := spans.attributes_of(record)):
            latest[resource["torch.distributed.rank"]] = facts.get("torch.stall.duration", 0)
            reached = max(reached, facts.get("torch.step.number", -1))
    return reached >= step and sum(seconds > 5.9 for seconds in latest.values()) == ranks


def run(jobs, env=None, ranks=3, fault="none", at=12, **settings):
    """Returns when the job has ended, or has hung and said so."""
    arguments = (
        f"{k}={v}" for k, v in {"ranks": ranks, "fault": fault, "at": at, **settings}.items()
    )
    job = jobs.start(PROGRAM, *arguments, env=env)
    if fault in HANGS:
        wait_for(
            lambda: time.sleep(0.5) or job.poll() is not None or _have_all_stopped(jobs, ranks, at)
        )
    if fault not in HANGS or job.poll() is not None:
        jobs.finish(job)
