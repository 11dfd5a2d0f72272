"""`torch-otel tune` on real programs."""

import json
import re
import sys

import psutil
import pytest

from support.jobs import PROGRAMS
from support.receiver import wait_for
from torch_otel._torch.settings import Setting
from torch_otel.reporting import payback
from torch_otel.tuning import search
from torch_otel.tuning.measures import Trial

PROGRAM = PROGRAMS / "compile/to_tune.py"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


def tune(jobs, *command):
    return json.loads(jobs.cli("tune", "--json", "--steps", "12", *command).stdout)


def test_it_finds_one_cause_behind_another_and_the_lines_do_the_same_when_pasted(jobs):
    result = jobs.cli("tune", "--steps", "12", PROGRAM)
    assert "several times" in result.stderr.splitlines()[0] and "trial 2: eager" in result.stderr
    assert re.search(r"torch.compile .*a step takes .* compiled and .* eagerly", result.stdout)
    assert ("If you go on compiling" in result.stdout) != ("has paid" in result.stdout)
    pasted = [line.strip() for line in result.stdout.partition("your program:")[2].splitlines()[2:]]
    assert pasted[0] == "import torch" and not {"model", "own-runs"} & {
        p.name for p in jobs.folder.iterdir()
    }
    (jobs.folder / "tuned.py").write_text("\n".join([*pasted, PROGRAM.read_text()]))
    again = tune(jobs, "tuned.py")
    assert [(t["name"], t["graphs"], t["graph_breaks"]) for t in again["trials"]] == [
        ("as it is", 1, 0),
        ("eager", 0, 0),
    ]
    assert again["setup"] == "" and again["trials"][1]["results"] == "same"


@pytest.mark.parametrize("kind", ["fragile", "sensitive"])
def test_a_setting_that_fails_or_changes_the_results_is_not_kept(jobs, kind):
    found = tune(jobs, PROGRAM, kind)
    trial = next(t for t in found["trials"] if t["name"] == "+ capture_scalar_outputs")
    assert (
        "not with this setting" in trial["error"]
        if kind == "fragile"
        else trial["results"] == "differ"
    )
    assert "capture_scalar" not in found["setup"] and "dynamic_sources" in found["setup"]


def test_results_that_differ_by_chance_are_not_held_against_a_setting(jobs):
    found = tune(jobs, PROGRAM, "unseeded")
    assert "could not be compared" in found["comparison"] and "capture_scalar" in found["setup"]


def test_under_torchrun(jobs):
    found = tune(jobs, *TORCHRUN, PROGRAM)
    assert not any(trial["error"] for trial in found["trials"])
    assert [trial["graphs"] for trial in found["trials"] if trial["kept"]][-1] == 1


@pytest.mark.integration
@pytest.mark.parametrize(("loop", "fewest"), [("generate", 2), ("train", 1)])
def test_it_takes_hugging_face_loops_to_their_fewest_graphs(jobs, loop, fewest):
    found = json.loads(
        jobs.cli("tune", "--json", PROGRAMS / "compile/transformer_loops.py", loop).stdout
    )
    kept = [trial for trial in found["trials"] if trial["kept"]]
    assert (
        found["trials"][0]["graphs"] > kept[-1]["graphs"] == fewest
        and kept[-1]["results"] == "same"
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ((), "usage"),
        (("-c", "import torch"), "called nothing"),
        (("missing.py",), "no script named missing.py"),
    ],
)
def test_a_command_that_compiles_nothing_is_run_once(jobs, command, message):
    result = jobs.cli("tune", "--", *command, status=2)
    assert message in result.stderr.splitlines()[-1] and "trial 2" not in result.stderr


def test_a_difference_within_the_noise_is_no_change():
    def trial(*times):
        return Trial("", [], None, times=times)

    steady = trial(*[1.0] * 10)
    assert [trial(*[t] * 10).speed_against(steady) for t in (0.8, 1.05, 1.2)] == [-1, 0, 1]
    assert trial(0.5, 0.9, 1.3, 1.7, 2.1).speed_against(steady) == 0
    assert trial(*[1.0] * 9, 50.0).speed_against(steady) == 0


@pytest.mark.parametrize(("cause", "is_kept"), [("machine", True), ("setting", False)])
def test_slower_steps_are_held_against_a_setting_only_if_it_causes_them(cause, is_kept):
    setting, names = Setting("torch._dynamo.config.capture_scalar_outputs", "True"), []

    def run(name, chosen):
        names.append(name)
        is_slow = len(names) > 2 if cause == "machine" else bool(chosen)
        graphs = 0 if chosen is None else 2 - len(chosen)
        times = (3.0 if is_slow else 1.0,) * 10
        return Trial(name, chosen or [], None, graphs, 0, 0, graphs, "step", times, (), (setting,))

    outcome = search.search(run)
    assert outcome.best.settings == [setting] * is_kept
    assert outcome.best.speed_against(outcome.eager) == 0
    assert [trial.name for trial, _ in outcome.trials] == names


def test_whether_compiling_pays():
    verdicts = [
        payback.sentence(0.02, *each, 5.0, "step")
        for each in ((0.01, -1), (0.01, 0), (0.02, 0), (0.03, 1))
    ]
    assert "paid for itself after 500 steps" in verdicts[0] and "vary too much" in verdicts[1]
    assert all("does not pay here" in verdict for verdict in verdicts[2:])


def test_a_diff_of_an_eager_run_and_a_compiled_one_says_whether_it_pays(jobs):
    for kind in ("eager", "compiled"):
        jobs.run("compile/slower.py", kind, env={"TORCH_OTEL_OUTPUT_DIR": str(jobs.folder / kind)})
    assert (
        "torch.compile does not pay here" in jobs.cli("diff", "eager", "compiled", status=1).stdout
    )


def test_an_overflow_is_not_the_same_result():
    finite, overflowed = (
        Trial("", [], None, results=([([2], total, total)],)) for total in (1.0, float("inf"))
    )
    assert not finite.has_results_of(overflowed) and overflowed.has_results_of(overflowed)


def test_stopping_it_stops_what_the_command_has_started(jobs):
    script = f"{sys.executable} -c 'import os, time; print(os.getpid(), flush=True); time.sleep(600)' > pid; true"
    process = jobs.launch(sys.executable, "-m", "torch_otel", "tune", "sh", "-c", script)
    wait_for(lambda: (jobs.folder / "pid").exists() and (jobs.folder / "pid").read_text())
    child = psutil.Process(int((jobs.folder / "pid").read_text()))
    process.terminate()
    jobs.finish(process, status=143)
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
