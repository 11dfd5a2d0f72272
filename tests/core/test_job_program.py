"""Imports, pickles, clocks, locks and threads that the program relies on."""

import copy
import subprocess
import threading
from pathlib import Path

import pytest
import torch

import torch_otel
from support.jobs import PROGRAMS
from support.models import Net, compiled, double
from support.receiver import wait_for
from torch_otel._torch import tap_build
from torch_otel._torch.patches import Patches


def test_ranks_agree_through_torchruns_store_without_importing_torch(jobs):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {
        "WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
    }
    for rank in "01":
        jobs.run("host/static_rendezvous.py", env={**variables, "RANK": rank})
    agreed = store.get("torch_otel/run").decode()
    assert [span.resource["torch.run.id"] for span in jobs.spans.named("torch.step")] == [
        agreed
    ] * 2


def test_a_decorated_function_can_be_pickled_and_its_copy_is_traced(jobs):
    assert jobs.run("host/pickle_decorated.py").stdout == "[2, 2]\n"
    assert jobs.spans.named("work").values("kind") == ["sum"] * 2


def test_a_scope_can_be_copied_while_it_is_open(record):
    record()
    scope = torch_otel.span("kept")
    with scope, copy.deepcopy(scope):
        pass
    assert record.spans.tree() == "kept\n  kept"


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_setting_the_wall_clock_changes_no_duration(jobs, jump):
    now = int(jobs.run("host/wall_clock_is_set.py", jump).stdout)
    found = jobs.spans
    assert all(0 < span.end - span.start < 600e9 for span in found)
    step = found.one("torch.step")
    for name in ("during", "torch.compile", "build_guards", "torch.compiled_region"):
        assert step.start <= found.one(name).start and found.one(name).end <= step.end
    assert abs(found.one("afterwards").start - now) < 600e9


@pytest.mark.parametrize("key", [987654321, (987654321, 2), 98765.4321, b"987654321"], ids=repr)
def test_no_dictionary_key_is_exported_without_capture_values(record, key):
    record(capture_values=False)
    function = compiled(lambda x, table: x * sum(len(value) for value in table.values()))
    for value in ("a", "bb", torch.ones(2), torch.ones(3)):
        function(torch.ones(2), {key: value})
    exported = [
        (s.name, s.events, [v for v in s.attributes.values() if isinstance(v, (str, list))])
        for s in record.spans
    ]
    details = [found.cause_detail for found in torch_otel.compilations()[1:]]
    assert len(details) == 3 and all(detail.startswith("table[...]") for detail in details)
    assert "98765" not in repr(exported)


def test_a_window_never_waits_for_the_gil_under_an_operators_lock(jobs):
    # Named for a standard module, which the courier must not take from the working folder.
    root, library = Path(torch.__file__).parent, jobs.folder / "operator.so"
    flags = [flag for flag in tap_build._flags() if not flag.endswith(("tap.cpp", "hidden"))]
    source = PROGRAMS / "host/operator_under_lock.cpp"
    subprocess.run(
        ["g++", source, *flags, f"-Wl,-rpath,{root}/lib", "-o", library], check=True, timeout=600
    )
    jobs.run("host/window_meets_locked_operator.py", library)
    assert jobs.spans.parent_of(jobs.spans.one("test::inner")).name == "request"


def test_a_tap_that_arrives_on_another_thread_serves_the_open_automatic_step(record, monkeypatch):
    function, built, loaded = compiled(double), threading.Event(), threading.Event()
    function(torch.ones(2))
    load = tap_build.TapBuild.load

    def load_in_the_background(build, wait=0.0):
        if built.is_set() and threading.current_thread() is not threading.main_thread():
            loaded.set()
            return load(build, wait)

    monkeypatch.setattr(tap_build.TapBuild, "load", load_in_the_background)
    record()
    optimizer = torch.optim.SGD(Net().parameters())
    built.set()
    assert loaded.wait(60)
    wait_for(lambda: torch._dynamo.eval_frame.set_eval_frame.__module__ == "torch_otel_tap")
    function(torch.ones(2))
    optimizer.step()
    found = record.spans
    assert [span.kind for span in found.children(found.one("torch.step"))] == [
        "torch.cache_lookup",
        "torch.compiled_region",
        "Optimizer.step#SGD.step",
    ]


def test_the_tap_checks_its_arguments():
    tap = tap_build.TapBuild().load(600)
    for function in (tap.open_step, tap.close_step):
        with pytest.raises(TypeError, match="expected"):
            function(1)


def test_a_name_that_torch_has_moved_turns_off_one_feature():
    patches = Patches()
    with patches.feature("pooled builds"):
        vars(Net)["submit"]
    assert patches.status == {"pooled builds": "'submit'"}
