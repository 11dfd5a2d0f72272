"""torch-otel run."""

import py_compile
import shutil
import signal
import sys

import pytest

from support import launchers, spans
from support.jobs import PROGRAMS
from support.receiver import free_port

pytestmark = pytest.mark.slow  # each program imports torch
UNEDITED = "cli/unedited.py"


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_run_passes_arguments_and_the_exit_status(jobs, target):
    shutil.copy(PROGRAMS / UNEDITED, jobs.folder / "job.py")
    assert (
        jobs.cli("run", *target, "--help", "-m", status=7).stdout == "['--help', '-m'] True\nTrue\n"
    )
    assert jobs.spans.one("torch.compile").resource["service.name"] == "job"


def test_run_gives_way_to_the_scripts_own_options(jobs):
    jobs.cli("run", PROGRAMS / "cli/own_options.py")
    assert spans.from_folder(jobs.folder / "mine").tree() == "work"


def test_every_python_below_a_script_is_in_one_run_and_keeps_its_sitecustomize(jobs):
    launchers.prepare(jobs)
    (jobs.folder / "site").mkdir()
    (jobs.folder / "site" / "sitecustomize.py").write_text("MINE = True")
    job = (
        "import sitecustomize as s, torch, torch_otel; assert s.MINE\nwith torch_otel.step(): pass"
    )
    (jobs.folder / "job.py").write_text(job)
    (jobs.folder / "all.sh").write_text(
        "#!/bin/sh\npython job.py && cd site && python ../job.py; exit 5"
    )
    (jobs.folder / "all.sh").chmod(0o700)
    variables = {"PYTHONPATH": str(jobs.folder / "site"), "TORCH_OTEL_OUTPUT_DIR": "runs"}
    assert jobs.cli("run", "./all.sh", env=variables, status=5).stderr.count("torch-otel") == 0
    steps = jobs.spans.named("torch.step")
    assert len({step.trace for step in steps}) == 2 and len(list(jobs.runs.iterdir())) == 1


def test_a_launcher_that_is_run_as_a_module_is_no_rank(jobs):
    launchers.prepare(jobs)
    local = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    jobs.cli("run", "-m", "torch.distributed.run", *local, launchers.TRAIN)
    launchers.assert_one_run(jobs)


def test_signals_reach_the_command_itself(jobs):
    job = jobs.launch(*launchers.RUN, "sh", "-c", "echo $$; grep SigIgn /proc/$$/status; read x")
    assert int(job.stdout.readline()) == job.pid
    assert not int(job.stdout.readline().split()[1], 16) & 1 << signal.SIGPIPE - 1
    job.terminate()
    jobs.finish(job, -signal.SIGTERM)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["true"], "no Python that has torch-otel started"),
        (["-c", "pass"], "no Python on this host imported torch"),
        (["-m", "this"], "no Python on this host imported torch"),
    ],
)
def test_it_says_why_nothing_was_recorded(jobs, command, reason):
    assert f"nothing was recorded: {reason}" in jobs.cli("run", *command).stderr


SELF_PORTRAIT = """import sys
print(type(__builtins__), sys.argv, sys.path, sys.flags, not sys._getframe().f_back, sorted(globals()))
print(sorted(set(sys.modules) - {"sitecustomize"}))
"""


@pytest.mark.parametrize("variables", [{}, {"PYTHONSAFEPATH": "1", "PYTHONPATH": "lib"}])
@pytest.mark.parametrize("target", ["job.py", "job.pyc", "folder"])
def test_a_python_without_torch_is_as_it_is_alone_and_loads_nothing_more(jobs, target, variables):
    (jobs.folder / "folder").mkdir()
    for name in ("job.py", "folder/__main__.py"):
        (jobs.folder / name).write_text(SELF_PORTRAIT)
    py_compile.compile(jobs.folder / "job.py", jobs.folder / "job.pyc")
    alone = jobs.python(target, "-x", env=variables).stdout
    assert jobs.cli("run", target, "-x", env=variables).stdout == alone


def test_a_command_is_run_as_a_shell_would_run_it(jobs):
    jobs.python("-m", "venv", "--without-pip", "other")
    scripts = {
        "train": f"#!{jobs.folder}/other/bin/python\nimport sys; print(sys.prefix)",
        "launch": f"echo {jobs.folder}/other",
    }
    for name, text in scripts.items():
        (jobs.folder / name).write_text(text)
        (jobs.folder / name).chmod(0o700)
        assert jobs.cli("run", f"./{name}").stdout == f"{jobs.folder}/other\n"
    (jobs.folder / "echo").write_text("Notes that share a command's name.")
    assert jobs.cli("run", "echo", "hello").stdout == "hello\n"


def test_a_python_with_torch_and_another_torch_otel_goes_on(jobs):
    for name, text in {"torch": "", "torch_otel/__init__": "", "sitecustomize": "MINE = 1"}.items():
        (jobs.folder / "site" / name).parent.mkdir(exist_ok=True)
        (jobs.folder / "site" / f"{name}.py").write_text(text)
    program = "import torch, sitecustomize; print(sitecustomize.MINE)"
    script = f'PYTHONPATH=$PYTHONPATH:site {sys.executable} -c "{program}"'
    result = jobs.cli("run", "sh", "-c", script)
    assert result.stdout == "1\n" and "this version is not installed for" in result.stderr


def test_it_runs_in_a_folder_that_has_been_deleted(jobs):
    script = f'mkdir gone; cd gone; rmdir ../gone; exec {" ".join(launchers.RUN)} -c "print(1)"'
    assert jobs.finish(jobs.launch("sh", "-c", script)).stdout == "1\n"
