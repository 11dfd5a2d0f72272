"""A job that closes descriptors, limits its files' size or has signal handlers that raise."""

import os
import sys

import pytest

from support.interruptions import interrupted
from support.jobs import our_lines
from support.receiver import wait_for
from torch_otel_exporters import CourierSpanProcessor


@pytest.mark.parametrize("ending", ["exit", "fork", "uninstrument", "restart", "kill"])
def test_export_goes_on_when_the_job_takes_over_our_descriptors(jobs, ending):
    killed = ending == "kill"
    result = jobs.run("exporters/closes_descriptors.py", ending, status=-9 if killed else 0)
    start = [] if killed else ["torch.startup"]  # Start-up is known when the first step ends.
    assert [span.name for span in jobs.spans] == [*start, "torch.step", "before", "after"]
    assert interrupted(jobs.spans) == ["torch.step"] * killed
    assert (jobs.folder / "mine").read_bytes() == b""
    assert len(our_lines(result.stderr)) == (ending == "restart")


def test_an_exec_after_closing_our_descriptors_still_ends_the_job(jobs):
    job = jobs.start("exporters/closes_descriptors.py", "exec")
    assert wait_for(lambda: interrupted(jobs.spans)) == ["torch.step"] and job.poll() is None
    jobs.finish(job)


def test_with_no_courier_to_reopen_them_from_one_line_says_why(jobs):
    result = jobs.run("exporters/closes_descriptors.py", "no_courier")
    assert result.stderr.count("closed the files through which we export") == 1
    assert (jobs.folder / "mine").read_bytes() == b""


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_closed_standard_streams_stay_free_and_a_death_is_reported(jobs, closed):
    jobs.run("exporters/without_a_stream.py", *closed, status=-9)
    assert wait_for(lambda: interrupted(jobs.spans)) == ["torch.step"] and len(jobs.spans) == 3


def test_a_processor_that_is_shut_down_holds_no_descriptor(tmp_path):
    before = set(os.listdir("/proc/self/fd"))
    processor = CourierSpanProcessor(output_dir=tmp_path)
    processor.shutdown()
    assert set(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize(("when", "workers"), [("before", 0), ("before", 2), ("after", 2)])
def test_everything_arrives_under_a_file_size_limit(jobs, receivers, when, workers):
    receiver = receivers().start()
    program = "exporters/limits_file_size.py"
    result = jobs.run(program, when, 300_000, workers, env=receiver.env)
    assert (result.stdout, result.stderr) == ("True\n", "")
    ids = receiver.span_ids()
    assert len(set(ids)) == len(ids) == len(jobs.spans) == 1500 * (2 + workers)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_file_size_limit_too_small_to_work_is_named_once(jobs, when):
    result = jobs.run("exporters/limits_file_size.py", when, 1000, 0)
    assert result.stdout == "False\n" and result.stderr.count("ulimit -f") == 1


def test_a_child_joins_its_parents_current_run_and_not_a_processors_journal(jobs):
    assert jobs.run("exporters/has_two_journals.py").stdout == "current\n"


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="it can leave any `with` block's lock held")
def test_a_signal_handlers_exception_reaches_the_program_and_leaves_no_lock_held(jobs):
    assert jobs.run("exporters/times_out.py").stdout == "0 False\n"
