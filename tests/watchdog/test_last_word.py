"""A scheduler kills the courier with the job, and a container ends with its first process."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import launchers, spans
from support.receiver import wait_for

PROGRAM = "launchers/long_step.py"
AS_PID_1 = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc")


def in_the_long_step(jobs, **options):
    job = jobs.start(PROGRAM, 0, "flush", **options)
    assert job.stdout.readline() == "in the step\n"
    wait_for(lambda: launchers.open_work(spans.requests_in(jobs.runs)))
    return job


def test_the_step_is_named_though_job_and_courier_die_together(jobs, receiver):
    job = in_the_long_step(jobs, env=receiver.env)
    (_, told), *_ = wait_for(lambda: launchers.open_work(receiver.requests))
    assert told["torch.step.number"] == 7
    assert jobs.findings("interrupted") == []  # it still runs
    launchers.kill_with_couriers([job.pid])
    (finding,) = jobs.findings("interrupted")
    assert finding["step"] == 7 and "last seen in step 7" in finding["message"]


def test_a_step_that_ended_before_the_kill_is_not_named(jobs):
    job = in_the_long_step(jobs)
    print(file=job.stdin, flush=True)
    wait_for(lambda: "no long work" in str(spans.requests_in(jobs.runs)))
    wait_for(lambda: "process state" in str(spans.requests_in(jobs.runs)))
    launchers.kill_with_couriers([job.pid])
    (finding,) = jobs.findings("interrupted")
    assert "was last seen after" in finding["message"] and finding.get("step") is None


def test_a_backend_without_logs_gets_a_span(jobs, receivers):
    receiver = receivers(signals=("traces",)).start()
    in_the_long_step(jobs, env=receiver.env)
    (told,) = wait_for(lambda: receiver.spans.named("torch_otel.still_open"))
    assert (told["torch_otel.open_span"], told["torch.step.number"]) == ("torch.step", 7)


@pytest.fixture
def as_pid_1(jobs):
    if subprocess.run([*AS_PID_1, "true"], check=False).returncode:
        pytest.skip("needs a PID namespace")
    program = launchers.FOLDER / "long_step.py"
    return lambda *arguments, env: jobs.launch(
        *AS_PID_1, sys.executable, program, *arguments, env=env
    )


def test_pid_1_stays_while_a_slow_endpoint_takes_its_spans(jobs, receivers, as_pid_1):
    receiver = receivers()
    answer = receiver._answer
    receiver._answer = lambda *request: time.sleep(0.3) or answer(*request)
    jobs.finish(as_pid_1(15_000, env=receiver.start().env | {"TORCH_OTEL_EXIT_TIMEOUT": None}))
    assert len(receiver.spans.named("work")) == 15_000


def test_pid_1_ignores_sigterm_as_before_and_holds_nothing_back(jobs, receiver, as_pid_1):
    job = as_pid_1(3, "wait", env=receiver.env | {"OTEL_METRIC_EXPORT_INTERVAL": "3600000"})
    assert job.stdout.readline() == "in the step\n"
    (first,) = psutil.Process(job.pid).children()
    first.send_signal(signal.SIGTERM)
    wait_for(lambda: spans.total(receiver.requests, "torch.step.duration") == 7)
    assert len(receiver.spans.named("work")) == 3 and first.status() != "zombie"
    first.kill()
