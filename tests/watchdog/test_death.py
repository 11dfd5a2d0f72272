"""What arrives when the job dies or hangs."""

import json
import re
import signal

import psutil
import pytest

from support import spans
from support.findings import on_any_machine
from support.interruptions import INTERRUPTED, interrupted
from support.jobs import PROGRAMS, couriers_of
from support.receiver import wait_for
from support.waits import read_line

MID_COMPILE = "watchdog/mid_compile.py"


def assert_died_mid_compile(found):
    assert len(found.named("ended")) == 300 and not found.orphans()
    assert interrupted(found) == [
        "torch.step",
        "forward",
        "torch.compile",
        "entire_frame_compile",
        "compile_attempt_0",
        "backend_compile",
    ]
    assert found.one("torch.compile")["torch.compile.current_step"] == "backend_compile"
    assert found.one("bytecode_tracing").error is None


@pytest.mark.parametrize(
    ("death", "status"), [("SIGKILL", -9), ("SIGTERM", -15), ("abort", -6), ("_exit", 3)]
)
def test_death_mid_compile(jobs, receivers, death, status):
    receiver = receivers().start()
    jobs.run(MID_COMPILE, death, env=receiver.env, status=status)
    assert_died_mid_compile(receiver.spans)
    (finding,) = jobs.findings("interrupted")
    assert "in step 41" in finding["message"] and "at backend_compile" in finding["message"]
    killer = signal.Signals(-status).name if status < 0 else None
    assert receiver.spans.one("torch.step").get("torch_otel.signal") == killer


def test_a_long_compile_shows_while_it_runs_and_sigterm_to_every_process(jobs, receiver):
    job = jobs.start(MID_COMPILE, "hang", env=receiver.env)
    read_line(job.stdout)
    wait_for(
        lambda: (
            sum(record["severityText"] == "WARN" for record in receiver.logs) >= 2
            and spans.total(receiver.requests, "torch.compile.active") == 1
            and "now in backend_compile" in str(receiver.logs)
        )
    )
    for process in (*couriers_of(job.pid), job):
        process.send_signal(signal.SIGTERM)
    jobs.finish(job, -15)
    found = receiver.spans
    assert_died_mid_compile(found)
    records = {record["spanId"]: record for record in receiver.logs if "spanId" in record}
    assert set(records) == {found.one("torch.step").id, found.one("torch.compile").id}
    assert "backend_compile" in records[found.one("torch.compile").id]["body"]["stringValue"]
    assert spans.total(receiver.requests, "torch.compile.active") == 0


def test_an_unsampled_step_arrives_in_its_trace_when_killed_before_the_courier_is_up(jobs):
    program = "watchdog/killed_in_unsampled_step.py"
    jobs.run(program, env={"RANK": "0", "WORLD_SIZE": "2"}, status=-9)
    jobs.run(program, env={"RANK": "1", "WORLD_SIZE": "2"})
    (dead,) = jobs.spans.having(INTERRUPTED, True)
    last = jobs.spans.having("torch.step.number", 999)
    assert dead.name == "torch.step rank 0" and [s.trace for s in last] == [dead.trace] * 2


def test_a_clean_exit_ends_what_a_daemon_thread_left_open_as_unfinished(jobs):
    jobs.run("watchdog/daemon_in_span.py")
    assert jobs.spans.one("daemon")["torch_otel.unfinished"]
    assert on_any_machine(jobs.findings()) == []
    assert interrupted(jobs.spans) == [] and jobs.spans.one("torch.step").error is None


def test_a_collective_that_its_worker_ends_during_a_clean_exit_is_no_death(jobs):
    jobs.run("watchdog/daemon_in_collective.py")
    assert jobs.spans.one("gloo:all_reduce").error is None and on_any_machine(jobs.findings()) == []


@pytest.mark.parametrize("ending", ["bad sample", "kill"])
def test_the_report_says_how_a_short_job_ended(jobs, ending):
    jobs.run("watchdog/short_job.py", ending, status=None)
    (finding,) = jobs.findings("interrupted")
    assert finding["step"] == 4 and ("bad sample" in finding["message"]) == ("bad" in ending)
    result = jobs.cli("report", jobs.runs, "--json")
    assert json.loads(result.stdout)["functions"][0]["calls"] == 4
    assert ("may lack its last second" in result.stderr) == ("kill" in ending)


def test_a_killed_worker_is_interrupted_and_a_surviving_one_does_not_hide_the_jobs_death(jobs):
    job = jobs.start("watchdog/killed_and_surviving_workers.py")
    read_line(job.stdout)
    wait_for(lambda: interrupted(jobs.spans) == ["worker"])
    (courier,) = couriers_of(job.pid)
    (survivor,) = psutil.Process(job.pid).children()
    job.kill()
    try:
        wait_for(lambda: not courier.is_running() or courier.status() == "zombie")
        assert interrupted(jobs.spans) == ["worker", "job"] and survivor.is_running()
    finally:
        survivor.kill()


@pytest.mark.integration
def test_a_killed_rank_and_its_waiting_peer_both_leave_their_last_state(jobs):
    jobs.torchrun(PROGRAMS / "watchdog/killed_rank.py", status=1)
    (finding,) = jobs.findings("interrupted")
    messages = {end["rank"]: end["message"] for end in (finding, *finding["peers"])}
    assert re.match(
        r"Rank 0 died in step 4, in stuck(, last seen at \S+)?; its last collective was gloo:all_reduce \(number 4\)",
        messages[0],
    )
    assert re.match(r"Rank 1 died in step 4, after [\d.]+ s in all_reduce", messages[1])
    dead = jobs.spans.having("torch_otel.interrupted", True)
    assert len({span.trace for span in dead}) == 1 and not jobs.spans.orphans()
    assert "gloo:all_reduce is still running" in "".join(
        file.read_text() for file in jobs.runs.rglob("logs*")
    )
