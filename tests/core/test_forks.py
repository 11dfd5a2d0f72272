"""Forked and spawned children of an instrumented process."""

import os

import pytest

from support.interruptions import interrupted


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_data_workers_share_the_courier_and_their_spans_arrive_once(jobs, method):
    result = jobs.run("core/data_workers.py", method)
    found = jobs.spans
    assert set(result.stdout.split()) == {"1"} and len(os.listdir(jobs.runs)) == 1
    assert sorted(found.named("item").values("index")) == list(range(8))
    assert len({span.id for span in found}) == len(found) and len(found.named("epoch")) == 1
    assert interrupted(found) == [] and jobs.total("torch.compiled_region.calls") == 9


def test_a_multiprocessing_child_that_instruments_itself_ends_cleanly(jobs):
    jobs.run("core/instrumented_child.py")
    assert len(jobs.spans.named("torch.step")) == 1 and interrupted(jobs.spans) == []


def test_forks_beside_busy_threads_neither_hang_nor_repeat_spans(jobs, receiver):
    jobs.run(
        "core/forks_beside_threads.py",
        env=receiver.env,
    )
    found = receiver.spans
    assert [found.parent_of(child).name for child in found.named("child")] == ["around"] * 10
    assert len(found.named("around")) == 10 and len({span.id for span in found}) == len(found)


def test_inductors_compile_workers_get_no_courier(jobs):
    result = jobs.run("core/compile_workers.py")
    assert result.stdout == "1\n"
