"""Who caused a slow step, and where the run's time went."""

import pytest

import torch_otel
from support.simulation import Rank


def simulate(folder, faults, ranks=3):
    """`faults` has what step 30 is like on some ranks. The others wait for the longest."""
    longest = max(sum(fault.values()) - 20 * ("milliseconds" in fault) for fault in faults.values())
    for number in range(ranks):
        rank, fault = Rank(number, ranks), faults.get(number, {})
        own = sum(fault.values()) - 20 * ("milliseconds" in fault)
        for step in range(60):
            rank.step(**{**fault, "wait_ms": longest - own} if step == 30 else {})
        rank.write(folder)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [({"input_ms": 900}, "input"), ({"gc_ms": 900}, "gc"), ({"milliseconds": 920}, "unknown")],
)
def test_the_rank_that_caused_it_is_named_beyond_the_detail_ranks_too(jobs, fault, reason):
    simulate(jobs.runs, {11: fault}, ranks=12)
    (finding,) = jobs.findings()
    assert (finding["kind"], finding["rank"], finding["reason"]) == ("slow_steps", 11, reason)
    assert finding["steps"] == [30] and finding["seconds"] == pytest.approx(0.9)
    steps = jobs.spans.having("torch.step.number", 30)
    assert steps.values("torch.step.slow_reason").count("collective") == 11
    assert finding["trace_id"] == steps.having("torch.step.slow_reason", reason)[0].trace


def test_a_small_recompile_is_not_blamed_for_another_ranks_stall(jobs):
    simulate(jobs.runs, {0: {"compile_ms": 100}, 2: {"input_ms": 5000}})
    found = jobs.findings()
    assert (found[0]["rank"], found[0]["reason"]) == (2, "input")
    assert "rank_stall" not in [finding["kind"] for finding in found]


def test_ranks_that_all_waited_are_not_named(jobs):
    for number in range(3):
        rank = Rank(number, 3)
        for step in range(60):
            rank.step(wait_ms=900 * (step == 30))
        rank.write(jobs.runs)
    assert [(f["rank"], f["reason"]) for f in jobs.findings()] == [(None, "collective")]


def test_the_categories_sum_to_the_wall_time(jobs):
    simulate(jobs.runs, {1: {"input_ms": 900}})
    report = jobs.report()
    known = {name: round(seconds, 2) for name, seconds in report["time"].items() if seconds > 0.005}
    assert known == {"input": 0.3, "collective": 0.6, "work": 1.2}
    assert report["wall_seconds"] == pytest.approx(2.1, abs=0.001)


def test_a_restart_and_the_steps_taken_again_are_restart_time(jobs):
    first, second = Rank(0, 1), Rank(0, 1, clock_error=10 * 10**9)
    for number in range(50):
        first.step(100, number=number)
    for number in range(30, 60):
        second.step(100, number=number)
    for attempt, rank in enumerate((first, second)):
        rank.write(
            jobs.runs, {"torch.run.restart_count": attempt, "service.instance.id": str(attempt)}
        )
    report = jobs.report()
    assert [report["time"]["work"], report["time"]["restart"]] == pytest.approx([6, 7], abs=0.01)
    assert [(f["kind"], f["steps_redone"]) for f in report["findings"]] == [("restart", 20)]


def test_the_report_in_a_notebook(record):
    record()
    assert torch_otel.flush(120)  # report() waits only 5 s, in which a courier may not yet be up
    for _ in range(3):
        with torch_otel.step():
            pass
    report = torch_otel.report()
    assert "1 rank, 3 steps" in report and repr(report).count("\n") > 1
    assert report._repr_html_().startswith("<iframe") and "&lt;h1&gt;Run" in report._repr_html_()


def test_without_a_run_folder_the_report_says_what_to_do(receivers):
    torch_otel.instrument(endpoint=receivers().start().env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    with pytest.raises(RuntimeError, match="output_dir"):
        torch_otel.report()
