"""Who is named while a real job hangs, and after it has failed."""

import json

import pytest

from support import spans
from support.findings import on_any_machine
from support.jobs import PROGRAMS, line_of
from support.receiver import wait_for
from support.stalls import stalled_ranks

FAULTY = PROGRAMS / "watchdog/faulty_rank.py"


def hang(jobs, receivers, fault):
    receiver = receivers().start()
    jobs.start_torchrun(FAULTY, fault, ranks=3, env=receiver.env)
    wait_for(
        lambda: (
            len(stalled_ranks(spans.requests_in(jobs.runs)))
            == len(stalled_ranks(receiver.requests))
            == 3
        )
    )
    return stalled_ranks(receiver.requests)


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["lock", "gil"])
def test_the_culprit_its_line_and_who_waits(jobs, receivers, fault):
    ranks = hang(jobs, receivers, fault)
    assert all(facts["torch.collective.last"] == "gloo:all_reduce" for facts in ranks.values())
    assert "in misbehave" in ranks[1]["code.stacktrace"] and "a local value" not in json.dumps(
        ranks
    )
    (finding,) = jobs.findings("hang")
    assert (finding["rank"], finding["waiting_ranks"], finding["step"]) == (1, [0, 2], 12)
    assert finding["location"] == line_of(FAULTY, fault)


@pytest.mark.integration
def test_a_mismatch_names_both_calls(jobs, receivers):
    hang(jobs, receivers, "mismatch")
    wait_for(lambda: jobs.findings("collective_mismatch"))
    finding = on_any_machine(jobs.findings())[0]
    assert finding["rank"] == 1 and "rank 1 called broadcast" in finding["message"]
    assert "ranks 0, 2 called all_reduce" in finding["message"]


@pytest.mark.integration
def test_a_long_checkpoint_is_no_hang(jobs, receivers):
    hang(jobs, receivers, "checkpoint")
    assert jobs.findings("hang") == []
    assert [(f["rank"], f["reason"]) for f in jobs.findings("long_running")] == [(1, "checkpoint")]


@pytest.mark.integration
def test_a_compile_that_outlasts_the_timeout_is_the_cause(jobs):
    jobs.finish(jobs.start_torchrun(FAULTY, "compile"), status=1)
    finding = on_any_machine(jobs.findings())[0]
    assert finding["rank"] == 1 and jobs.findings("hang") == []
    assert (
        "Rank 0 timed out in all_reduce because rank 1 was still compiling loss_of"
        in finding["message"]
    )


@pytest.mark.integration
def test_a_restart_names_the_rank_that_failed_first(jobs):
    jobs.torchrun("--max-restarts", "1", FAULTY, "raise")
    report = jobs.report()
    finding = on_any_machine(report["findings"])[0]
    assert (finding["kind"], finding["rank"], finding["steps_redone"]) == ("restart", 1, 12)
    assert "ValueError: corrupt shard" in finding["message"]
    found = jobs.spans
    assert len(found.named("torch.startup")) == 4 and report["time"]["restart"] > 0
    assert report["wall_seconds"] == pytest.approx(
        (max(s.end for s in found) - found[0].start) / 1e9, rel=0.2
    )


def test_where_py_spy_may_not_look_the_job_gives_its_own_stack(jobs):
    program = PROGRAMS / "watchdog/unreadable.py"
    job = jobs.start(program, env={"PYTHONPATH": str(program.parent)})
    wait_for(lambda: stalled_ranks(spans.requests_in(jobs.runs)))
    (finding,) = jobs.findings("hang")
    assert finding["location"] == line_of(program, "stuck")
    assert "in-process, as py-spy failed" in finding["message"]
    jobs.finish(job)
    assert jobs.findings("hang") == []


def test_a_step_that_never_ends_keeps_its_stack(jobs):
    program = PROGRAMS / "watchdog/unreadable.py"
    job = jobs.start(program, env={"PYTHONPATH": str(program.parent)})
    wait_for(lambda: stalled_ranks(spans.requests_in(jobs.runs)))
    job.kill()
    jobs.finish(job, -9)
    assert str(program) in jobs.spans.one("torch.step")["code.stacktrace"]
