"""What arrives when the courier is killed, stopped or cut off."""

from support.interruptions import interrupted
from support.jobs import couriers_of, our_lines
from support.receiver import wait_for
from support.waits import read_line

ON_COMMAND = "exporters/spans_on_command.py"


def command(job, line):
    job.stdin.write(f"{line}\n")
    job.stdin.flush()
    return read_line(job.stdout).strip()


def test_a_killed_courier_is_restarted_a_bounded_number_of_times(jobs):
    job = jobs.start(ON_COMMAND, 0, 60)
    results = [command(job, 10)]
    for _ in range(6):
        couriers_of(job.pid)[0].kill()
        results.append(command(job, 10))
    assert command(job, 0) == "False" and couriers_of(job.pid) == []
    lines = our_lines(jobs.finish(job).stderr)
    assert results == ["True"] * 6 + ["False"] and len(jobs.spans) == 67
    assert sum("restarted" in line for line in lines) == 5
    # These are ten spans and two steps. Each step may also have been in a list for the run folder.
    assert 12 <= int(lines[-1].split()[1]) <= 14 and "never left the job" in lines[-1]


def test_a_stopped_courier_is_replaced_and_every_span_arrives_or_is_counted(jobs):
    job = jobs.start(ON_COMMAND, 8000, 0.2)
    wait_for(lambda: command(job, 0) == "True")
    (courier,) = couriers_of(job.pid)
    courier.suspend()
    assert command(job, 5000) == "False"
    command(job, "patience 1")
    wait_for(lambda: couriers_of(job.pid) not in ([], [courier]))
    command(job, "patience 60")  # on a busy machine the new one can be slow to start
    jobs.finish(job)
    dropped = jobs.total("torch_otel.dropped", {"reason": "queue_full"})
    assert 0 < dropped == 5000 - len(jobs.spans) and interrupted(jobs.spans) == []


def test_compiles_are_the_last_to_go(jobs):
    jobs.run("exporters/compile_with_full_queue.py")
    assert jobs.total("torch_otel.dropped") > 0
    assert jobs.spans.one("torch.compile") in jobs.spans.ancestors(
        jobs.spans.one("bytecode_tracing")
    )


def test_a_stopped_courier_wakes_and_delivers_when_the_job_is_killed(jobs):
    job = jobs.start(ON_COMMAND, 1, 0.2)
    wait_for(lambda: command(job, 0) == "True")
    couriers_of(job.pid)[0].suspend()
    command(job, 5)
    job.kill()
    jobs.finish(job, -9)
    assert len(jobs.spans) == 5


def test_a_program_that_closes_our_files_gets_none_of_our_bytes(jobs):
    jobs.run("exporters/closes_our_files.py")
    assert {path.read_text() for path in jobs.folder.glob("mine*")} == {"ok"}
    assert [span.name for span in jobs.spans] == ["work"]
