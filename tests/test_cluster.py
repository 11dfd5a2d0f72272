"""Jobs on NCCL, and on its like for the test device, at default settings: the report and the alerts."""

import json
import shutil
import statistics

import pytest
import torch

from support import cluster, prometheus, spans
from support.devices import need_two, only_cuda, only_simulated
from support.jobs import line_of

NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}
HOST_TIME = {"TORCH_OTEL_DEVICE_TIME": "0"}
AS_IN_NCCL2 = {"TEST_RANGES_AS_IN_NCCL2": "1"}


def line(name):
    return line_of(cluster.PROGRAM, name)


def assert_alerts(jobs, wanted, about, grows=False):
    if shutil.which("promtool"):  # a GPU machine may not have it
        firing = prometheus.firing(jobs, spans.requests_in(jobs.runs), grows)
        assert {alert for alert in firing if alert[0] in about} == wanted


def medians(jobs, rank, *keys):
    """Over the steps that the host was well ahead for, in which a busy machine changes nothing."""
    steps = [
        s for s in jobs.spans.named("torch.step") if s.resource["torch.distributed.rank"] == rank
    ]
    steps = [step for step in steps if step.get("torch.device.lag", 0) > 0.02] or steps
    return [statistics.median(step.get(key, 0) for step in steps) for key in keys]


@only_simulated
@pytest.mark.parametrize(
    ("model", "env"),
    [
        *(
            (model, None)
            for model in ("plain", "overlapped", "functional", "own_stream", "unbatched")
        ),
        *((model, None) for model in ("ddp", "fsdp")),
        ("ddp", AS_IN_NCCL2),
    ],
)
def test_a_slow_device_is_named_however_its_peer_waits(jobs, device, model, env):
    cluster.run(jobs, env, 2, "slow_device", model=model, sync=0, steps=30, size=2)
    (finding,) = jobs.findings("straggler")
    assert (finding["rank"], finding["reason"]) == (1, "device")
    waits = [medians(jobs, rank, "torch.step.time.collective")[0] for rank in (0, 1)]
    assert waits[0] - waits[1] == pytest.approx(0.04, abs=0.008)
    assert_alerts(jobs, {("TorchStraggler", 1)}, {"TorchStraggler"}, grows=True)


@only_simulated
def test_a_collective_that_work_hides_costs_nothing(jobs, device):
    cluster.run(jobs, ranks=2, model="overlapped", sync=0, steps=30)
    keys = "torch.step.time.collective", "torch.device.collective"
    waited, under_way = zip(*(medians(jobs, rank, *keys) for rank in (0, 1)), strict=True)
    assert max(waited) < 0.001 and not jobs.findings("straggler")
    # The rank that happened to start first keeps its lead, so its collectives last that much longer.
    assert min(under_way) == pytest.approx(0.01, abs=0.002) or torch.__version__ >= (2, 15)


def test_phases_are_in_device_time(jobs, device):
    cluster.run(jobs, ranks=1, model="ddp", sync=0, steps=40, size=0)
    report = json.loads(jobs.cli("report", "--json").stdout)
    names = ("before_backward", "backward", "optimizer")
    found = medians(jobs, 0, *(f"torch.device.phase.{name}" for name in names))
    assert found == pytest.approx([0.0133, 0.0267, 0.005], abs=0.003)
    assert report["phases_on_device"]
    assert sum(report["phases"].values()) == pytest.approx(report["time"]["work"])
    assert report["phases"]["optimizer"] == pytest.approx(40 * 0.005, rel=0.3)
    assert jobs.total("torch.step.phase.time", {"phase": "optimizer"}) > 0.1


@pytest.mark.parametrize("env", [None, HOST_TIME], ids=["default", "host time"])
@pytest.mark.parametrize(("fault", "reason"), [("slow_input", "input"), ("host_work", "work")])
def test_slow_input_or_host_work_needs_no_device_time(jobs, device, fault, reason, env):
    need_two(device)
    cluster.run(jobs, env, 2, fault, sync=10)
    (finding,) = jobs.findings("straggler")
    assert (finding["rank"], finding["reason"]) == (1, reason)
    assert finding["location"] == line(fault.replace("_", " "))
    assert_alerts(jobs, {("TorchStraggler", 1)}, {"TorchStraggler"}, grows=True)


HANG_ALERTS = {"TorchRankHangs", "TorchAllRanksWait"}
FULL_QUEUE = {"sync": 0, "holds_gil": True}
HANGS = {
    "plain": ("hang", None, {}),
    "no recorder": ("hang", NO_RECORDER, {"ranks": 2}),
    "full queue": ("hang", None, {"ranks": 2, **FULL_QUEUE}),
    "graph": ("hang_with_gil", None, {"model": "graph"}),
    "pipeline": ("hang", None, {"model": "pipeline"}),
    "between steps": ("hang_between_steps", None, {"model": "ddp", "ranks": 2}),
    "stuck kernel": ("stuck_kernel", None, {}),
    "queries block": ("hang", {"TEST_QUERIES_BLOCK": "1"}, {"ranks": 2}),
    "only the stacks tell": ("hang", NO_RECORDER | HOST_TIME, FULL_QUEUE),
    "only the counts tell": ("hang", NO_RECORDER | HOST_TIME, {"ranks": 2}),
    "no tap": ("hang", {"TORCH_OTEL_NATIVE_TAP": "0"}, {"ranks": 2}),
}


@only_simulated
@pytest.mark.parametrize("name", HANGS)
def test_a_hang_names_its_culprit_and_no_rank_that_waits(jobs, device, name):
    fault, env, settings = HANGS[name]
    cluster.run(jobs, env, fault=fault, **settings)
    (finding,) = jobs.findings("hang")
    peers = [0, 2][: settings.get("ranks", 3) - 1]
    assert (finding["rank"], finding["waiting_ranks"]) == (1, peers)
    waits_at = (
        line("sync") if settings.get("sync", 1) else line_of("device/accelerator.py", "launch")
    )
    places = {line(fault.replace("_", " ")): [1], waits_at: peers}
    assert finding["ranks_by_location"] == places
    assert_alerts(jobs, {("TorchRankHangs", 1)}, HANG_ALERTS)


@only_simulated
@pytest.mark.parametrize("env", [None, NO_RECORDER | HOST_TIME], ids=["default", "no evidence"])
def test_a_long_checkpoint_pages_nobody(jobs, device, env):
    cluster.run(jobs, env, fault="checkpoint")
    (finding,) = jobs.findings("long_running")
    assert (finding["rank"], finding["waiting_ranks"], jobs.findings("hang")) == (1, [0, 2], [])
    assert_alerts(jobs, set(), HANG_ALERTS)


@only_simulated
def test_the_recorder_is_read_and_never_queries_the_device_with_the_gil(jobs, device):
    cluster.run(jobs, ranks=2, fault="hang")
    (finding,) = jobs.findings("hang")
    assert "rank 0 waits for it in all_reduce" in finding["message"]
    assert not (jobs.folder / "queried-with-gil").exists()


@only_cuda
def test_a_hang_on_real_nccl(jobs, device):
    need_two(device)
    cluster.run(jobs, ranks=2, fault="hang")
    (finding,) = jobs.findings("hang")
    assert (finding["rank"], finding["location"]) == (1, line("hang"))
    assert "rank 0 waits for it in all_reduce" in finding["message"]


@only_cuda
@pytest.mark.parametrize("model", ["ddp", "fsdp"])
def test_a_slow_device_on_real_nccl(jobs, device, model):
    need_two(device)
    cluster.run(jobs, None, min(4, torch.cuda.device_count()), "slow_device", model=model, sync=10)
    assert [(f["rank"], f["reason"]) for f in jobs.findings("straggler")] == [(1, "device")]
