"""Costs that last, on simulated ranks, where the true cost is known exactly."""

import json

import pytest

from support.sampled_rank import EVALUATION, FORWARD, LOGGING, METRIC, SampledRank, site
from torch_otel import schema
from torch_otel.watchdog.samples.source_lines import Work
from torch_otel_exporters.records import LogRecord, SpanRecord

AT_METRIC, AT_LOGGING = "/job/train.py:20", "/job/train.py:30"


def simulate(folder, each_step, steps=1000):
    rank = SampledRank()
    for number in range(steps):
        rank.train(**each_step(number))
    rank.write(folder)
    return folder


def report(jobs, each_step, steps=1000):
    simulate(jobs.runs, each_step, steps)
    found = json.loads(jobs.cli("report", "--json").stdout)
    assert found["complete"]
    return found


def test_an_ordinary_job_has_its_step_time_and_phases_and_no_finding(jobs):
    found = report(jobs, lambda number: {"tokens": 1000, "extra": {METRIC: 0.5}})
    assert found["step_time"] == pytest.approx(
        {"median": 0.0205, "p95": 0.0205, "tokens_per_second": 48780}, rel=1e-3
    )
    shares = {name: seconds / found["time"]["work"] for name, seconds in found["phases"].items()}
    assert shares == pytest.approx(
        {"forward": 0.29, "backward": 0.59, "optimizer": 0.1, "other": 0.02}, abs=0.05
    )
    assert found["findings"] == []
    assert (
        "Step time: 20 ms (median), 20 ms (95th percentile), 48,780 tokens a second"
        in jobs.cli("report").stdout
    )


@pytest.mark.parametrize("reason", ["unknown", "cpu_contention", "checkpoint"])
def test_one_stall_on_the_next_line_changes_neither_the_line_nor_the_price_of_a_steady_cost(
    jobs, reason
):
    neighbour = site("checkpoint" if reason == "checkpoint" else "other", 21, "sync", Work.PYTHON)
    stall = {"extra": {METRIC: 20, neighbour._replace(activity="other"): 100, neighbour: 2900}}
    stall["cpu_wait_ms"] = 2900 * (reason == "cpu_contention")
    simulate(jobs.runs, lambda number: stall if number == 60 else {"extra": {METRIC: 20}}, 120)
    (steady,), (slow,) = jobs.findings("steady_cost"), jobs.findings("slow_steps")
    assert (steady["location"], slow["steps"]) == (AT_METRIC, [60])
    assert steady["seconds"] == pytest.approx(2.4, rel=0.2)


@pytest.mark.parametrize(
    "paying", [lambda ms: {"extra": {METRIC: ms}}, lambda ms: {"input_ms": ms}]
)
def test_a_cost_that_every_rank_pays_does_not_hide_one_ranks_stall(jobs, paying):
    for number in range(2):
        rank = SampledRank(number, 2)
        for step in range(120):
            stall = 1500 * (step == 60)
            rank.train(**paying(20 + stall * number), wait_ms=stall * (1 - number))
        rank.write(jobs.runs)
    found = [(finding["kind"], finding["rank"]) for finding in jobs.findings()]
    assert found == [("steady_cost", None), ("slow_steps", 1)]


@pytest.mark.parametrize(
    ("early", "late", "kind"),
    [
        ((0, 0, 150), (50, 50, 50), "steady_cost"),
        ((0, 0, 150), (0, 0, 150), "steady_cost"),
        ((0, 0, 0), (50, 50, 50), "slowdown"),
    ],
)
def test_a_worker_whose_batches_come_in_bursts_is_one_steady_cost(jobs, early, late, kind):
    rank = SampledRank()
    started = LogRecord(rank.now, "", {schema.WORKERS: [1]})
    for number in range(150):
        rank.train(scale=0.1, input_ms=(early if number < 24 else late)[number % 3])
    rank.write(jobs.runs, logs=[started])
    assert [(found["kind"], found["reason"]) for found in jobs.findings()] == [(kind, "input")]


def test_samples_that_a_collector_has_cut_are_named_and_the_others_still_count(jobs):
    rank = SampledRank()
    for _ in range(300):
        rank.train({METRIC: 20})
    cut = {schema.SAMPLES: '[1800000000000000000,["forw', schema.SAMPLES_OF: 0}
    rank.write(jobs.runs, logs=[LogRecord(rank.now + 1, "", cut)])
    found = jobs.report()
    assert not found["complete"] and "stack samples are damaged" in found["warnings"][0]
    assert [finding["location"] for finding in found["findings"]] == [AT_METRIC]


def test_two_steady_causes_are_two_findings(jobs):
    found = report(jobs, lambda number: {"extra": {METRIC: 20, LOGGING: 10}})["findings"]
    assert [(f["kind"], f["reason"], f["location"]) for f in found] == [
        ("steady_cost", "python", AT_METRIC),
        ("steady_cost", "python", AT_LOGGING),
    ]
    assert [f["seconds"] for f in found] == pytest.approx([20, 10], rel=0.15)


@pytest.mark.parametrize(("first", "end"), [(400, 1000), (300, 600)])
def test_a_slowdown_is_priced_from_every_step_and_is_one_finding(jobs, first, end):
    (found,) = report(jobs, lambda number: {"extra": {METRIC: 120 * (first <= number < end)}})[
        "findings"
    ]
    assert (found["kind"], found["from_step"], found["to_step"]) == ("slowdown", first, end - 1)
    assert (found["before"], found["after"]) == pytest.approx((0.02, 0.14))
    assert (found["location"], found["seconds"]) == (AT_METRIC, pytest.approx(0.12 * (end - first)))


def test_a_gradual_slowdown(jobs):
    (found,) = report(jobs, lambda number: {"extra": {METRIC: number / 25}})["findings"]
    assert (found["kind"], found["gradual"], found["location"]) == ("slowdown", True, AT_METRIC)
    assert found["seconds"] == pytest.approx(20, rel=0.1)


def test_short_steps_that_are_not_listed_one_by_one_still_count(jobs):
    each_step = lambda number: {"scale": 0.05, "extra": {METRIC: 2 * (number >= 6000)}}  # noqa: E731
    (found,) = report(jobs, each_step, steps=12_000)["findings"]
    assert (found["kind"], found["seconds"]) == ("slowdown", pytest.approx(12, rel=0.02))
    assert found["from_step"] == pytest.approx(6000, abs=100)


def test_regular_slow_steps_are_one_finding_and_a_stall_is_another(jobs):
    def each_step(number):
        return {"extra": {METRIC: 40 * (number % 10 == 9), LOGGING: 1000 * (number == 555)}}

    regular, stall = report(jobs, each_step)["findings"]
    assert (regular["period"], regular["location"], regular["seconds"]) == (
        10,
        AT_METRIC,
        pytest.approx(4),
    )
    assert (stall["period"], stall["location"], stall["steps"]) == (None, AT_LOGGING, [555])


def test_logging_that_takes_little_of_the_run_is_no_finding(jobs):
    assert (
        report(jobs, lambda number: {"extra": {LOGGING: 60 * (number % 100 == 99)}})["findings"]
        == []
    )


def test_evaluation_is_a_row_of_the_time_table(jobs):
    found = report(jobs, lambda number: {"extra": {EVALUATION: 800 * (number % 200 == 150)}})
    assert found["findings"] == [] and found["time"]["evaluation"] == pytest.approx(4)
    assert found["phases"]["forward"] == pytest.approx(6, rel=0.2)


@pytest.mark.parametrize("gives_tokens", [True, False])
def test_a_large_batch_is_no_slow_step(jobs, gives_tokens):
    def each_step(number):
        scale = 4 if number % 17 == 5 else 1
        return {"scale": scale, "tokens": 512 * scale * gives_tokens}

    assert report(jobs, each_step)["findings"] == []
    assert bool(jobs.spans.having("torch.step.slow", True)) != gives_tokens


def test_waiting_for_input_in_every_step_is_not_told_as_its_jitter(jobs):
    (found,) = report(jobs, lambda number: {"input_ms": 48 + 60 * (number % 97 == 3)})["findings"]
    assert (found["kind"], found["reason"], found["cause"]) == (
        "steady_cost",
        "input",
        "no_workers",
    )
    assert (found["seconds"], found["share"]) == pytest.approx((48.6, 0.71), rel=0.01)


def test_a_straggler_has_its_line_against_its_peers(jobs):
    for number in range(4):
        rank = SampledRank(number, 4)
        for _ in range(300):
            rank.train({LOGGING: 1, METRIC: 15 * (number == 2)}, wait_ms=15 * (number != 2))
        rank.write(jobs.runs)
    (found,) = jobs.findings()
    assert (found["kind"], found["rank"], found["location"]) == ("straggler", 2, AT_METRIC)


def test_a_slow_start_up_names_its_largest_part(jobs):
    rank = SampledRank()
    facts = {schema.STARTUP_IN["weights"]: 31.0, schema.STARTUP_IN["imports"]: 9.0}
    facts[schema.STARTUP_LOCATION] = "/job/train.py:3"
    rank.spans.append(SpanRecord(1, 1, 0, schema.STARTUP, rank.now - 40 * 10**9, rank.now, facts))
    rank.train()
    rank.write(jobs.runs)
    (found,) = jobs.findings()
    assert (found["kind"], found["reason"], found["location"]) == (
        "slow_startup",
        "weights",
        "/job/train.py:3",
    )
    assert found["seconds"] == pytest.approx(40)


def test_diff_puts_step_time_first_and_names_the_phase_and_the_line(jobs):
    usual = simulate(jobs.folder / "usual", lambda number: {"scale": 1 + number % 5 / 50})
    noisy = simulate(jobs.folder / "noisy", lambda number: {"scale": 1.15 + number % 5 / 50})
    slower = simulate(jobs.folder / "slower", lambda number: {"extra": {METRIC: 5}})
    now_and_then = simulate(
        jobs.folder / "periodic", lambda n: {"extra": {METRIC: 99 * (n % 10 == 0)}}
    )
    result = json.loads(jobs.cli("diff", usual, slower, "--json", status=1).stdout)
    assert [(c["measure"], c["is_regression"]) for c in result["changes"]] == [("step time", True)]
    shifts = {shift["kind"]: shift["name"] for shift in reversed(result["in_a_step"])}
    assert shifts["phase"] == "other" and shifts["line"].startswith(AT_METRIC)
    assert "mean step time" in jobs.cli("diff", usual, now_and_then, status=1).stdout
    jobs.cli("diff", usual, slower, "--step-time", 50)
    jobs.cli("diff", usual, noisy)
    jobs.cli("diff", slower, usual)


def test_diff_passes_a_higher_median_if_the_whole_run_is_shorter(jobs):
    in_bursts = simulate(jobs.folder / "bursts", lambda n: {"gc_ms": 200 * (n % 10 == 0)})
    spread_out = simulate(jobs.folder / "spread", lambda n: {"gc_ms": 8})
    median, mean = json.loads(jobs.cli("diff", in_bursts, spread_out, "--json").stdout)["changes"]
    assert median["after"] > 1.3 * median["before"] and mean["after"] < 0.8 * mean["before"]
    jobs.cli("diff", spread_out, in_bursts, status=1)


def test_diff_fails_a_long_wait_that_recurs_and_not_one_that_came_once(jobs):
    def waiting(name, steps, milliseconds):
        return simulate(jobs.folder / name, lambda n: {"input_ms": milliseconds * (n in steps)})

    epochs = (250, 500, 750)
    usual, at_each_epoch = waiting("usual", (), 0), waiting("epochs", epochs, 3000)
    result = json.loads(jobs.cli("diff", usual, at_each_epoch, "--json", status=1).stdout)
    (failed,) = (change for change in result["changes"] if change["is_regression"])
    assert (failed["measure"], failed["after"]) == (
        "mean step time",
        pytest.approx(0.029, rel=0.01),
    )
    jobs.cli("diff", usual, waiting("once", (500,), 9000))
    jobs.cli("diff", at_each_epoch, waiting("slower disk", epochs, 5000))


@pytest.mark.parametrize(("cpus", "words"), [(2, "has only 2 CPUs"), (32, "a free CPU for each")])
def test_advice_to_add_workers_says_when_there_are_no_cpus_for_them(jobs, cpus, words):
    rank = SampledRank()
    for _ in range(300):
        rank.train(input_ms=20)
    rank.write(jobs.runs, {schema.CPUS: cpus})
    (found,) = jobs.findings()
    assert "num_workers=4" in found["fix"] and words in found["fix"]


@pytest.mark.parametrize(("waited", "kinds"), [(0, ["slowdown"]), (20, [])])
def test_a_line_of_the_model_is_not_blamed_for_a_crowded_machine(jobs, waited, kinds):
    slower = {"extra": {FORWARD: 66}, "cpu_wait_ms": waited}
    found = report(jobs, lambda number: slower if number >= 500 else {})
    assert [finding["kind"] for finding in found["findings"]] == kinds
    assert found["time"]["cpu_contention"] == pytest.approx(waited / 2)


def test_slow_steps_in_the_model_say_how_long_they_waited_for_a_cpu(jobs):
    slow = {"scale": 50, "cpu_wait_ms": 400}
    (found,) = report(jobs, lambda number: slow if number in (300, 410, 777) else {})["findings"]
    assert "waited for a CPU for 40% of those steps" in found["message"]


def test_diff_forgives_a_compile_that_made_steps_faster(jobs):
    quick = simulate(
        jobs.folder / "quick", lambda number: {"scale": 0.2, "compile_ms": 9000 * (number == 0)}
    )
    eager = simulate(jobs.folder / "eager", lambda number: {})
    same = simulate(jobs.folder / "same", lambda number: {"compile_ms": 9000 * (number == 0)})
    jobs.cli("diff", eager, quick, "--recompiles", 1)
    jobs.cli("diff", eager, same, "--recompiles", 1, status=1)
