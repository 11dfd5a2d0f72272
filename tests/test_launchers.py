"""Real launchers and schedulers. Those marked `launchers` need what `./nox -s launchers` installs."""

import getpass
import os
import shutil
import subprocess
import sys

import pytest

from support import launchers, spans
from support.jobs import our_lines
from support.launchers import FOLDER, RANK, RUN, TRAIN, assert_last_step_is_named, assert_one_run
from support.receiver import free_port, wait_for

pytestmark = pytest.mark.integration
real = pytest.mark.launchers


@pytest.fixture(autouse=True)
def prepared(jobs):
    launchers.prepare(jobs)


MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2)


def command(name):
    port = free_port()
    torchrun = (
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    accelerate = ("accelerate", "launch", "--multi_gpu", "--num_processes=2")
    return {
        "torchrun": (*RUN, *torchrun, TRAIN),
        "accelerate": (*RUN, *accelerate, f"--main_process_port={port}", TRAIN),
        "lightning": (sys.executable, FOLDER / "lightning_ddp.py"),
        "mpirun": (*RUN, *MPIRUN, "python", TRAIN),
        "run in mpirun": (*MPIRUN, *RUN, TRAIN),
        "ray": (*RUN, "python", FOLDER / "ray_fits.py", 1),
    }[name]


OTHERS = [pytest.param(name, marks=real) for name in ("accelerate", "mpirun", "run in mpirun")]


@pytest.mark.parametrize("name", ["torchrun", "lightning", *OTHERS])
def test_one_job_is_one_run_and_one_step_one_trace(jobs, name):
    pytest.importorskip("lightning")
    result = jobs.finish(jobs.launch(*command(name)))
    assert our_lines(result.stderr) == []
    assert_one_run(jobs)
    assert name != "lightning" or len(jobs.spans.named("before the group")) == 2


@real
@pytest.mark.parametrize("name", ["torchrun", "lightning", "accelerate", "mpirun", "ray"])
def test_a_job_that_is_killed_with_its_couriers_names_its_last_step(jobs, name):
    assert_last_step_is_named(jobs, lambda: jobs.launch(*command(name)))


@real
def test_two_ray_fits_share_a_run_and_no_trace(jobs):
    jobs.finish(jobs.launch(*RUN, "python", FOLDER / "ray_fits.py", 2))
    assert_one_run(jobs, starts=2)
    assert not jobs.findings("interrupted")


def test_two_agents_agree_on_the_attempt_after_an_elastic_restart(jobs):
    meeting = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job")
    elastic = ("--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1", "--monitor-interval=0.2")
    torchrun = (sys.executable, "-m", "torch.distributed.run", *meeting, *elastic)
    agents = [jobs.launch(*torchrun, FOLDER / "restarted.py") for _ in range(2)]
    for agent in agents:
        jobs.finish(agent, None)  # the one that hosts the store may leave first
    steps = assert_one_run(jobs, starts=2, steps=3)
    attempts = {(s.resource[RANK], s.resource["torch.run.restart_count"]) for s in steps}
    assert attempts == {(0, 0), (1, 0), (0, 1), (1, 1)}


def test_forked_workers_that_take_no_steps_are_ranks(jobs):
    jobs.run("launchers/forked_server.py")
    assert len(list(jobs.runs.iterdir())) == 1
    metrics = spans.items(spans.requests_in(jobs.runs), "Metrics", "metrics")
    counted = {who.get(RANK) for who, metric in metrics if metric["name"] == "torch.compile.count"}
    assert counted == {0, 1} and jobs.total("torch.compile.count") == 2


@pytest.fixture
def slurm(jobs, tmp_path_factory):
    """A cluster of one node. Its daemons end with the test."""
    folder, host = tmp_path_factory.mktemp("slurm"), os.uname().nodename.partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "SlurmUser": getpass.getuser(),
        "AuthInfo": f"socket={folder}/munge",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "KillWait": 1,
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    (folder / "key").write_bytes(os.urandom(64))
    jobs.env["SLURM_CONF"] = str(folder / "slurm.conf")
    files = ("socket=munge", "key-file=key", "pid-file=munge.pid", "seed-file=seed")
    munge = ("munged", "-Ff", *(f"--{pair.replace('=', f'={folder}/')}" for pair in files))
    daemons = []
    with open(folder / "log", "w") as log:
        for name, *arguments in (munge, ("slurmctld", "-D"), ("slurmd", "-D", "-N", host)):
            program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
            env = os.environ | jobs.env
            daemons.append(subprocess.Popen([program, *arguments], env=env, stdout=log, stderr=log))
            wait_for((folder / "munge").exists)
    try:
        wait_for(lambda: "idle" in jobs.finish(jobs.launch("sinfo"), None).stdout)
        yield
    finally:
        for daemon in reversed(daemons):
            daemon.kill()
            daemon.wait()


@real
@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(
    "order", [(*RUN, "srun", "-n2"), ("srun", "-n2", *RUN)], ids=["outside", "inside"]
)
def test_slurm(jobs, order):
    jobs.finish(jobs.launch(*order, "python", TRAIN))
    steps = assert_one_run(jobs)
    assert steps[0].resource["torch.run.launcher"] == "slurm"


@real
@pytest.mark.usefixtures("slurm")
def test_scancel_leaves_the_last_step(jobs):
    def cancel(_):
        jobs.finish(jobs.launch("scancel", "--signal=KILL", "--partition=all"))

    assert_last_step_is_named(jobs, lambda: jobs.launch("srun", "-n2", *RUN, TRAIN), cancel)


@real
@pytest.mark.usefixtures("slurm")
def test_plain_python_in_a_batch_script_is_no_rank(jobs):
    jobs.finish(
        jobs.launch("sbatch", "--wait", "-n4", f"--wrap=python {FOLDER / 'long_step.py'} 0")
    )
    resource = jobs.spans.named("torch.step")[0].resource
    assert resource["torch.run.launcher"] == "slurm" and RANK not in resource
