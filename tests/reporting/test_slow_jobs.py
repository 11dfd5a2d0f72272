"""Real jobs that lose time: the finding, its line, and what its fix does."""

import json

import pytest

from support.jobs import line_of, our_lines

JOB = "reporting/slow_job.py"


def report_of(jobs, *arguments, program=JOB):
    folder = jobs.folder / "-".join(("run", *arguments))
    jobs.run(program, *arguments, env={"TORCH_OTEL_OUTPUT_DIR": str(folder)})
    return jobs.report(folder)


def steady_cost(report, reason):
    (cost,) = (
        f for f in report["findings"] if f["kind"] == "steady_cost" and f["reason"] == reason
    )
    return cost


def test_python_in_the_loop_has_its_line_its_caller_and_its_library_call(jobs):
    report = report_of(jobs, "python")
    cost = steady_cost(report, "python")
    assert (cost["location"], cost["library_call"]) == (line_of(JOB, "python"), "json.dumps")
    assert len(cost["called_from"]) == 1 and cost["share"] > 0.5
    assert sum(report["phases"].values()) == pytest.approx(report["time"]["work"])
    assert report["phases"]["other"] > report["time"]["work"] / 2


@pytest.mark.parametrize(
    ("fault", "reason", "line", "fix"),
    [
        ("collect", "gc", "collect", "Remove this `gc.collect()`"),
        ("checkpoint", "checkpoint", "checkpoint", "Save less often"),
        ("no_workers", "input", "slow rows", "num_workers=4, persistent_workers=True"),
        ("too_few_workers", "input", "slow rows", "num_workers=4, persistent_workers=True"),
        ("worker_start", "input", "worker_start", "persistent_workers=True"),
    ],
)
def test_a_steady_cost_has_its_line_and_a_fix_that_removes_most_of_it(
    jobs, fault, reason, line, fix
):
    report = report_of(jobs, fault)
    cost = steady_cost(report, reason)
    assert cost["location"] == line_of(JOB, line) and fix in cost["fix"]
    assert cost.get("cause", fault) == fault
    assert cost["seconds"] == pytest.approx(report["time"][reason], rel=0.25)
    assert report_of(jobs, fault, "fixed")["time"][reason] < cost["seconds"] / 2


def test_freezing_shortens_the_collections_that_start_by_themselves(jobs):
    before, after = (
        report_of(jobs, name, program="reporting/many_objects.py") for name in ("as is", "fixed")
    )
    assert any("gc.freeze()" in f["fix"] for f in before["findings"] if f.get("reason") == "gc")
    shares = [report["time"]["gc"] / report["time"]["work"] for report in (before, after)]
    assert shares[1] < 0.8 * shares[0]


def test_anomaly_mode_is_told_while_it_is_on(jobs):
    on, off = (
        report_of(jobs, name, program="reporting/left_on.py") for name in ("anomaly", "fixed")
    )
    told = [
        [f["fix"] for f in report["findings"] if f["kind"] == "anomaly_mode"]
        for report in (on, off)
    ]
    assert "set_detect_anomaly" in told[0][0] and not told[1]


def test_skipped_batches_are_blamed_on_the_line_that_skips_them(jobs):
    report = report_of(jobs, "skip", program="reporting/left_on.py")
    (stall,) = (f for f in report["findings"] if 41 in f.get("steps", ()))
    assert (stall["reason"], stall["location"]) == (
        "input",
        line_of("reporting/left_on.py", "skip"),
    )


def test_a_slow_step_carries_its_line_on_its_span_and_phases_are_in_the_metrics(jobs):
    jobs.run(JOB, "stall")
    (step,) = jobs.spans.named("torch.step").having("torch.step.number", 31)
    assert step["torch.step.location"] == line_of(JOB, "stall")
    assert step["torch.step.library_call"] == "time.sleep"
    (finding,) = (f for f in jobs.findings("slow_steps") if 31 in f["steps"])
    assert finding["location"] == line_of(JOB, "stall")
    assert jobs.total("torch.step.phase.time", {"phase": "other"}) > 1.0
    work = jobs.total("torch.step.time", {"category": "work"})
    assert jobs.total("torch.step.phase.time") == pytest.approx(work, rel=0.01)


def test_a_scheduled_evaluation_is_a_row_and_no_finding(jobs):
    report = report_of(jobs, "evaluation")
    assert report["time"]["evaluation"] > max(3, report["time"]["work"])  # four of a second each
    assert not [f for f in report["findings"] if f.get("period")]


def test_the_start_up_is_divided(jobs):
    report = report_of(jobs, program="watchdog/slow_start.py")
    parts = report["startup"]
    assert sum(parts.values()) == pytest.approx(report["time"]["startup"])
    assert min(parts["imports"], parts["weights"], parts["first_batch"]) > 0.6
    assert report["time"]["input"] < 0.5


def test_where_sampling_is_not_permitted_it_says_so_and_names_no_line(jobs):
    result = jobs.run("watchdog/not_to_be_read.py")
    assert [line for line in our_lines(result.stderr) if "stacks are not sampled" in line]
    report = json.loads(jobs.cli("report", "--json").stdout)
    assert "does not let one process read another" in report["warnings"][0]
    assert report["phases"] is None and any(40 in f.get("steps", ()) for f in report["findings"])
    assert {finding["location"] for finding in report["findings"]} == {None}
    assert not any(
        "torch.step.location" in step.attributes for step in jobs.spans.named("torch.step")
    )


def test_sampling_can_be_turned_off(jobs):
    result = jobs.run(JOB, "stall", env={"TORCH_OTEL_SAMPLE_STACKS": "0"})
    report = json.loads(jobs.cli("report", "--json").stdout)
    assert report["stack_samples"] == 0 and not report["warnings"] and not our_lines(result.stderr)
