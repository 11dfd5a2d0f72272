"""A report counts every file and process of a run, each span once, and knows which still live."""

import bz2
import gzip
import json
import shutil
import sys
import time

import pytest
import torch

import torch_otel
from support.receiver import wait_for
from support.waits import read_line

STEPS = """import sys, time, torch_otel
torch_otel.instrument()
for _ in range(int(sys.argv[1])):
    with torch_otel.step(): time.sleep(0.05)
"""


def run_ranks(jobs, **variables):
    for rank in "01":
        ids = {"RANK": rank, "WORLD_SIZE": "2", "TORCH_OTEL_RUN_ID": "r"}
        jobs.python("-c", STEPS, 3, env=ids | variables)
    files = sorted((jobs.runs / "r").iterdir())
    return [f for f in files if f.name.split("-")[1] == files[0].name.split("-")[1]]


def packed(compress, ending):
    def pack(file):
        file.with_name(file.name + ending).write_bytes(compress(file.read_bytes()))
        file.unlink()

    return pack


def to_a_subfolder(file):
    (file.parent / "node1").mkdir(exist_ok=True)
    file.rename(file.parent / "node1" / file.name)


def to_another_nodes_folder(file):
    (file.parents[1] / "node1" / "r").mkdir(parents=True, exist_ok=True)
    file.rename(file.parents[1] / "node1" / "r" / file.name)


def to_an_array(file):
    requests = list(map(json.loads, file.read_text().splitlines()))
    file.with_name(file.name.replace(".v1", "")).write_text(json.dumps(requests, indent=1))
    file.unlink()


@pytest.mark.parametrize(
    "change",
    [
        *(packed(gzip.compress, ".gz"), packed(bz2.compress, ".bz2")),
        *(to_a_subfolder, to_another_nodes_folder, to_an_array),
        lambda file: shutil.copy(file, f"{file}.1"),
    ],
    ids=["gzip", "bz2", "subfolder", "folder of a node", "array", "copy"],
)
def test_one_ranks_files_are_read_wherever_and_however_they_are_kept(jobs, change):
    jobs.python("-c", STEPS, 7)  # an earlier run, which must stay apart
    files = run_ranks(jobs)
    expected = jobs.report()
    for file in files:
        change(file)
    assert (expected["ranks"], expected["steps"]) == (2, 3)
    assert jobs.report() | {"folder": 0} == expected | {"folder": 0}


def test_a_damaged_packed_file_is_named(jobs):
    (traces, *_) = [file for file in run_ranks(jobs) if file.name.startswith("traces")]
    packed(lambda data: gzip.compress(data)[:-30], ".gz")(traces)
    assert any("gzip data ends early" in warning for warning in jobs.report()["warnings"])


def test_a_span_that_was_delivered_twice_counts_once(record, jobs):
    record()
    for x in (torch.ones(2), torch.ones(2).double()):
        with torch_otel.step():
            torch.compile(lambda x: x + 1, backend="eager")(x)
    torch_otel.uninstrument()
    expected = jobs.report()
    for file in jobs.runs.rglob("*.jsonl"):
        file.write_text(file.read_text() * 2)
    assert jobs.report() == expected and expected["compiles"] == 2


def test_the_steps_and_the_time_of_processes_that_follow_each_other_add_up(jobs):
    for steps in (10, 30):
        jobs.python("-c", STEPS, steps, env={"TORCH_OTEL_RUN_ID": "r"})
    found = jobs.report()
    assert found["steps"] == 40 and found["time"]["work"] >= 40 * 0.05


def test_ranks_that_are_given_one_instance_id_stay_apart(jobs):
    given = "service.instance.id=pod,k8s.pod.name=mine,host.name=node,torch.run.job=7"
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "other", "JOB_NAME": "other"}
    run_ranks(jobs, OTEL_RESOURCE_ATTRIBUTES=given, **in_a_pod)
    keys = ("service.instance.id", "k8s.pod.name", "host.name", "torch.run.job")
    assert {tuple(map(span.resource.get, keys)) for span in jobs.spans} == {
        (f"pod-rank{rank}", "mine", "node", "7") for rank in (0, 1)
    }
    for file in jobs.runs.rglob("*.jsonl"):  # as a Collector's processor may make them
        text = file.read_text().replace("-rank0", "").replace("-rank1", "")
        file.write_text(text.replace("torch_otel.process.id", "dropped"))
    assert (jobs.report()["ranks"], jobs.report()["steps"]) == (2, 3)


def test_a_ranks_own_subprocess_is_in_its_run_and_is_no_restart(jobs):
    helper = f"subprocess.run([sys.executable, '-c', {STEPS!r}, '2'], start_new_session=True)"
    (jobs.folder / "job.py").write_text(f"{STEPS}import subprocess\n{helper}")
    jobs.torchrun("job.py", 3)
    found = jobs.report()
    assert (found["ranks"], found["steps"], len(list(jobs.runs.iterdir()))) == (2, 3, 1)
    assert not jobs.findings("restart") and "leave out 4 steps" in found["warnings"][0]


def test_a_job_on_another_host_is_alive_while_its_sign_of_life_is_fresh(jobs):
    job = jobs.launch(sys.executable, "-uc", STEPS + "with torch_otel.step(): print(); input()", 1)
    read_line(job.stdout)
    wait_for(lambda: any("open_span" in file.read_text() for file in jobs.runs.rglob("logs*")))
    (sign,) = wait_for(lambda: list(jobs.runs.glob("*/.alive-*[0-9]")))
    copy = shutil.copytree(
        sign.parent, jobs.folder / "copy", ignore=shutil.ignore_patterns("*.tmp")
    )
    for age, deaths in ((-600, 0), (600, 1)):
        (copy / sign.name).write_text(json.dumps(["another host", 1, "1", time.time() - age]))
        assert len(jobs.findings("interrupted", copy)) == deaths


def test_a_missing_rank_and_an_archive_that_cannot_be_read_are_named(jobs):
    for file in run_ranks(jobs):
        file.unlink()
    (jobs.runs / "r" / "node.tgz").write_bytes(gzip.compress(bytes(range(256)) * 9)[:10])
    damage, missing = jobs.report()["warnings"]
    assert damage.startswith("node.tgz: ") and missing.startswith("it has nothing from rank")
