"""Programs that must work with torch-otel as they do without it."""

import pickle
import sys

import cloudpickle
import pytest
import torch

from torch_otel.core import active

SPAN = "import torch_otel\ntorch_otel.instrument()\nwith torch_otel.span('work'): pass\n"


def test_a_program_that_waits_for_any_child_meets_only_its_own(jobs):
    compiler = jobs.folder / "compiler"
    compiler.write_text("#!/bin/sh\nsleep 5\n")
    compiler.chmod(0o700)
    variables = {"TORCH_OTEL_CACHE_DIR": str(jobs.folder / "cache"), "CXX": str(compiler)}
    assert jobs.run("host/waits_for_any_child.py", env=variables).stdout == "True\n"
    assert jobs.spans.one("work")


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "embedded"])
def test_a_program_that_is_its_own_executable_is_never_started_again(jobs, is_frozen):
    program = jobs.folder / "app"
    program.write_text("#!/bin/sh\ntouch started-again\n")
    program.chmod(0o700)
    pretend = f"import sys; sys.frozen, sys.executable = {is_frozen}, {str(program)!r}\n"
    result = jobs.python("-c", pretend + SPAN)
    assert not (jobs.folder / "started-again").exists()
    assert ("this program is frozen" in result.stderr) == is_frozen
    assert len(jobs.spans.named("work")) == (not is_frozen)


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_the_programs_modules_with_standard_names_stay_its_own(jobs, is_imported_first):
    names = ["resource", "statistics", "mmap", "shlex", "queue", "random", "logging", "email"]
    names = [name for name in names if name not in sys.builtin_module_names]
    for name in names:
        (jobs.folder / f"{name}.py").write_text(f"print('{name}')")
    own = f"import {', '.join(names)}\n"
    (jobs.folder / "job.py").write_text(own + SPAN + own if is_imported_first else SPAN + own)
    assert jobs.python("job.py", env={"PYTHONPATH": str(jobs.folder)}).stdout.split() == names
    assert jobs.spans.one("work")


def test_a_compile_beside_the_programs_own_resource_and_statistics(jobs):
    for name in ("resource", "statistics"):
        (jobs.folder / f"{name}.py").touch()
    job = "import torch\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))"
    (jobs.folder / "job.py").write_text(job)
    jobs.cli("run", "job.py")
    assert jobs.spans.one("torch.compile")


def test_a_profiler_and_every_function_that_we_wrap_can_be_cloudpickled(record):
    record()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert type(pickle.loads(cloudpickle.dumps(torch.profiler.profile()))) is torch.profiler.profile
    for owner, name, _, _ in active.session.services.patches._made:
        wrapper = getattr(owner, name)
        if hasattr(wrapper, "__wrapped__") and "<locals>" not in wrapper.__qualname__:
            assert b"torch_otel" not in cloudpickle.dumps(wrapper), name


def test_a_path_object_on_sys_path_changes_nothing(jobs):
    jobs.python("-c", "import pathlib, sys; sys.path.insert(1, pathlib.Path())\n" + SPAN)
    assert jobs.spans.one("work")
