"""What is not a recompile: compiles that never run, slow ones, lookups, and Triton's own."""

import getpass
import importlib.util
import os

import pytest

from support.jobs import line_of


def report_of(jobs, program, *arguments, **env):
    folder = jobs.folder / f"run-{len(list(jobs.folder.glob('run-*')))}"
    output = jobs.run(program, *arguments, env={"TORCH_OTEL_OUTPUT_DIR": str(folder), **env}).stdout
    return jobs.report(folder), output


def of_kind(report, kind):
    return [finding for finding in report["findings"] if finding["kind"] == kind]


def test_a_compile_that_never_runs_has_its_line_and_a_fix_that_makes_it_run(jobs):
    program = "compile/never_compiled.py"
    report, compiled = report_of(jobs, program)
    fixes = {finding["location"]: finding["fix"] for finding in of_kind(report, "not_compiled")}
    assert "model.forward = torch.compile(model.forward)" in fixes.pop(line_of(program, "method"))
    if "Sequential" not in compiled:  # some releases of torch do compile it
        assert "model = torch.compile(model)" in fixes.pop(line_of(program, "built in"))
    assert not fixes
    assert not of_kind(report_of(jobs, program, "stance")[0], "not_compiled")
    report, compiled = report_of(jobs, program, "fixed")
    assert not of_kind(report, "not_compiled")
    assert {"Writer.forward", "Sequential.forward"} <= set(compiled.split())


@pytest.mark.parametrize(
    ("reason", "repeats", "fix"), [("loop", 30, "the loop's body"), ("blocks", 20, "each `Block`")]
)
def test_a_slow_compile_names_what_repeats_and_its_fix_compiles_that_once(
    jobs, reason, repeats, fix
):
    program = "compile/slow.py"
    (finding,) = of_kind(report_of(jobs, program, reason)[0], "slow_compile")
    assert (finding["reason"], finding["repeats"]) == (reason, repeats) and fix in finding["fix"]
    assert (finding["location"] == line_of(program, "loop")) == (reason == "loop")
    report, graphs = report_of(jobs, program, reason, "fixed")
    assert int(graphs) == 1 and not of_kind(report, "slow_compile")


def test_a_cache_that_is_not_kept_and_what_a_second_start_saves(jobs):
    temporary = jobs.folder / "temporary"
    temporary.mkdir()
    default = temporary / f"torchinductor_{getpass.getuser()}"
    env = {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(default)}
    cold, _ = report_of(jobs, "compile/cold_start.py", **env)
    (finding,) = of_kind(cold, "slow_compile")
    assert "0 compiles hit Inductor's cache and 1 missed it" in finding["message"]
    kept = default.rename(jobs.folder / "kept")
    warm, _ = report_of(
        jobs, "compile/cold_start.py", **env | {"TORCHINDUCTOR_CACHE_DIR": str(kept)}
    )
    assert not of_kind(warm, "slow_compile")
    assert warm["compile_phases"].get("Inductor", 0) < finding["seconds"] / 2


def test_lookups_are_a_finding_by_their_share_of_the_step(jobs):
    before, _ = report_of(jobs, "compile/small_blocks.py")
    (finding,) = of_kind(before, "guard_overhead")
    assert "Compile the module that holds these" in finding["fix"] and finding["share"] > 0.03
    after, _ = report_of(jobs, "compile/small_blocks.py", "fixed")
    assert [f["calls"] * 8 for f in after["functions"]] == [f["calls"] for f in before["functions"]]


def test_tritons_own_compiles_are_under_their_steps_with_the_argument_that_changed(jobs):
    # Inductor acts differently where Triton is installed, so it is kept in a folder of its own.
    folder = os.environ.get("TEST_TRITON_FOLDER", "")
    if not (folder or importlib.util.find_spec("triton")):
        pytest.skip("Triton is not installed")
    env = {"PYTHONPATH": folder, "TRITON_CACHE_DIR": str(jobs.folder / "triton")}
    assert (
        int(jobs.run("compile/own_kernel.py", env=env).stdout) == 5
    )  # the program's hook still hears each
    compiles = jobs.spans.named("torch.compile")
    assert set(compiles.values("torch.compile.kind")) == {"triton"}
    assert [
        (span["torch.step.number"], span.get("torch.compile.cause_detail")) for span in compiles
    ] == [
        (0, None),
        (2, "length changed from i32 (a multiple of 16) to i32"),
        (3, "width changed from 64 to 128"),
        *[(4, None)] * 2,
        *[(6, "length changed from 16 to 32")] * 2,
    ]
    assert compiles.values("torch.compile.after_warmup") == [False] * 2 + [True] * 5
    step = jobs.spans.named("torch.step").having("torch.step.number", 3)[0]
    assert step["torch.step.time.compile"] > 0 and compiles[2].parent == step.id
    messages = [finding["message"] for finding in jobs.findings("recompiles")]
    assert any(m.startswith("Triton compiled fill 2 times, because length") for m in messages)
    assert any(m.startswith("Triton autotuned fill") and "length changed" in m for m in messages)
