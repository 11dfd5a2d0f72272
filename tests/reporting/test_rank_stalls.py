"""Which rank held up the others, and by how much."""

import re

import pytest

from support.findings import on_any_machine
from support.jobs import ROOT
from support.simulation import Rank
from support.stalls import simulate, simulate_work


@pytest.mark.integration
def test_the_rank_to_blame_under_torchrun(jobs):
    # Otherwise a busy machine's slow steps could use up the allowance for the detail of step 25.
    jobs.torchrun(ROOT / "examples" / "ddp.py", env={"TORCH_OTEL_SPAN_BUDGET": "1"})
    (finding,) = [f for f in jobs.findings("rank_stall") if f["step"] == 25]
    sentence = r"rank 0 recompiled because a batch had 13 rows instead of 16; rank 1 waited [\d.]+ m?s in all_reduce"
    assert re.search(sentence, finding["message"]) and finding["rank"] == 0
    assert jobs.findings("rank_divergence") == jobs.findings("recompiles") == []  # the same cause
    steps = jobs.spans.named("torch.step").having("torch.step.number", 25)
    assert (
        sorted(step.name for step in steps) == ["torch.step rank 0", "torch.step rank 1"]
        and steps[0].trace == steps[1].trace
    )
    for step in steps:
        kinds = {
            s.get("torch.range.kind")
            for s in jobs.spans
            if s.trace == step.trace and s.resource == step.resource
        }
        assert kinds == {None, "dataloader", "ddp", "optimizer", "collective"}


def test_a_healthy_job_under_torchrun_has_no_findings(jobs, tmp_path):
    program = tmp_path / "even.py"
    program.write_text((ROOT / "examples" / "ddp.py").read_text().replace("= 13", "= 16"))
    jobs.torchrun(program)
    # On a busy machine, one rank's first compile can take twice as long as the other's.
    found = on_any_machine(jobs.findings())
    assert [f for f in found if (f["kind"], f.get("step")) != ("rank_stall", 0)] == []
    simulate_work(tmp_path / "steady", lambda rank, step: 100, ranks=2)
    assert "No findings." in jobs.cli("report", tmp_path / "steady").stdout


@pytest.mark.parametrize(
    ("collective", "delay", "effect"),
    [
        ("gloo:all_reduce", 0, "ranks 0, 2 waited up to 895 ms in all_reduce"),
        ("nccl:all_reduce", 0, "ranks 0, 2 lost up to 895 ms"),
        (None, 1, "ranks 0, 2 lost up to 895 ms"),
    ],
)
def test_a_stall_needs_neither_agreeing_clocks_nor_collective_ranges(
    jobs, collective, delay, effect
):
    simulate(jobs.runs, collective, delay)
    (finding,) = jobs.findings("rank_stall")
    assert (
        finding["message"]
        == f"In step 30, rank 1 recompiled because a batch had 13 rows instead of 16; {effect} (x in forward)."
    )
    assert (finding["rank"], finding["seconds"]) == (1, pytest.approx(0.895))


@pytest.mark.parametrize("peer", [{"compile_ms": 880}, {}], ids=["compiles too", "is not held up"])
def test_no_stall_is_invented(jobs, peer):
    for number in range(2):
        rank = Rank(number, 2)
        for step in range(40):
            rank.step(**({} if step != 30 else peer if number else {"compile_ms": 900}))
        rank.write(jobs.runs)
    assert jobs.findings("rank_stall") == []


def test_a_compile_is_blamed_for_no_more_than_it_took(jobs):
    for number in range(2):
        rank = Rank(number, 2)
        slow = {"wait_ms": 2000} if number else {"compile_ms": 70, "milliseconds": 1950}
        for step in range(40):
            rank.step(**(slow if step == 30 else {}))
        rank.write(jobs.runs)
    (finding,) = jobs.findings("rank_stall")
    assert "2.0 s in all_reduce, of which the compile explains only 70 ms" in finding["message"]
