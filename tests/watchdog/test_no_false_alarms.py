"""What is no hang and no failure, each beside its look-alike that is one."""

import signal

import pytest

from support import spans
from support.findings import on_any_machine
from support.jobs import PROGRAMS, line_of
from support.receiver import wait_for
from support.waits import read_line

QUIET = "watchdog/quiet_ranks.py"
FAILURES = ("exit 1", "raise 1", "fork", "spawn")


def records(jobs):
    found = spans.items(spans.requests_in(jobs.runs), "Logs", "logRecords")
    return [(r.get("torch.distributed.rank"), spans.attributes_of(record)) for r, record in found]


def long_stalls(jobs):
    """Each rank's latest activity, once it has lasted long enough for a finding."""
    latest = {rank: facts for rank, facts in records(jobs) if "torch.stall.activity" in facts}
    return {
        rank: facts["torch.stall.activity"]
        for rank, facts in latest.items()
        if facts.get("torch.stall.duration", 0) > 5
    }


@pytest.mark.parametrize(
    ("work", "native"), [("operators", "1"), ("operators", "0"), ("python", "1")]
)
def test_a_busy_process_is_no_hang_until_it_only_spins(jobs, work, native):
    job = jobs.start("watchdog/busy_then_stuck.py", work, env={"TORCH_OTEL_NATIVE_TAP": native})
    read_line(job.stdout)
    wait_for(
        lambda: any(
            facts.get("torch.step.number") == 5 and facts.get("torch_otel.running_for", 0) > 10
            for _, facts in records(jobs)
        )
    )
    expected = ["long_running"] if work == "python" else []
    assert [finding["kind"] for finding in on_any_machine(jobs.findings())] == expected
    (jobs.folder / "stop").touch()
    wait_for(lambda: long_stalls(jobs) == {None: "other"})
    assert jobs.findings("hang")[0]["location"].endswith("busy_then_stuck.py:25")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("case", "activities", "findings"),
    [
        ("idle", {0: "other", 1: "idle"}, []),
        ("no request yet", {0: "other", 1: "idle"}, [("long_running", None)]),
        ("stuck server", {0: "other", 1: "collective"}, [("hang", 0)]),
        ("evaluates", {0: "busy", 1: "collective"}, [("long_running", 0)]),
    ],
)
def test_a_rank_that_others_wait_for_may_be_idle_busy_or_stuck(jobs, case, activities, findings):
    jobs.start(QUIET, case)
    wait_for(lambda: long_stalls(jobs) == activities)
    assert [(f["kind"], f["rank"]) for f in on_any_machine(jobs.findings())] == findings


@pytest.mark.integration
def test_the_diagnosis_of_a_hang_outlasts_its_timeout_under_spawn(jobs):
    jobs.cli("run", PROGRAMS / QUIET, "timeout", status=1)
    hang, ending = on_any_machine(jobs.findings())
    assert (hang["kind"], hang["rank"], hang["waiting_ranks"]) == ("hang", 0, [1])
    assert ending["kind"] == "interrupted" and "ProcessRaised" not in ending["message"]


@pytest.mark.integration
def test_ranks_that_raise_the_same_error_are_told_of_together(jobs):
    jobs.run(QUIET, "same error", status=1)
    (finding,) = jobs.findings("interrupted")
    assert finding["message"].startswith("Ranks 0-1 failed in step 5 (ValueError: bad config")
    assert finding["rank"] is None and finding["location"] == line_of(QUIET, "raised")


@pytest.mark.integration
def test_a_rank_with_an_error_of_its_own_was_not_merely_stopped(jobs):
    jobs.run(QUIET, "other errors", status=1)
    (finding,) = jobs.findings("interrupted")
    assert all(text in finding["message"] for text in ("KeyError", "ValueError", "failed too"))


@pytest.mark.parametrize(
    "ending", ["return", "exit 0", "raise 0", "caught exit", "uninstrument", *FAILURES]
)
def test_a_failed_last_step_is_the_end_only_if_the_process_failed(jobs, ending):
    jobs.run("watchdog/endings.py", ending, status=int(ending.endswith("1")))
    places = [finding["location"] for finding in jobs.findings("interrupted")]
    assert places == ([line_of("watchdog/endings.py", "raised")] if ending in FAILURES else [])


def test_a_live_server_whose_latest_request_failed_has_not_ended(jobs):
    job = jobs.start("watchdog/endings.py", "serve on")
    assert read_line(job.stdout).strip() == "True"
    assert jobs.findings("interrupted") == []


@pytest.mark.parametrize("steps", ["automatic", "explicit"])
@pytest.mark.parametrize(
    "ending", ["returns", "raises", "raises after a flush", "is stuck", "is used again"]
)
def test_a_ray_worker_that_is_killed_has_died_unless_its_function_returned(jobs, ending, steps):
    variables = {"RAY_JOB_ID": "1", "GLOO_SOCKET_IFNAME": "lo"}
    job = jobs.start("watchdog/killed_worker.py", ending, steps, env=variables)
    jobs.finish_after_courier(job, -signal.SIGKILL)
    assert bool(jobs.findings("interrupted")) == (ending != "returns")
