"""What NVML adds to a finding, through NVIDIA's real bindings and a stand-in for its library."""

import subprocess

import pytest

from support import cluster
from support.devices import only_simulated
from support.jobs import PROGRAMS


@pytest.fixture
def nvml(jobs):
    source, library = PROGRAMS / "watchdog/nvml.c", jobs.folder / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_LIBRARY_PATH": str(jobs.folder), "OTEL_RESOURCE_ATTRIBUTES": "torch.gpu.uuid=GPU-1"}


def test_a_death_has_the_errors_that_came_just_before_it(jobs, nvml):
    jobs.run("watchdog/failing_gpu.py", env=nvml, status=-9)
    (finding,) = jobs.findings("interrupted")
    wanted = "throttling by its temperature, 2 uncorrected ECC errors, Xid error 79."
    assert finding["message"].endswith(f"For its GPU, NVML reported {wanted}")
    assert jobs.spans.one("torch.step")["torch.gpu.xid_errors"] == [79]


@only_simulated
@pytest.mark.parametrize("fault", ["slow_device", "slow_input"])
def test_only_a_rank_that_is_blamed_for_its_device_has_its_throttling(jobs, device, nvml, fault):
    cluster.run(jobs, nvml, 2, fault, sync=10)
    (finding,) = jobs.findings("straggler")
    assert ("throttling by its temperature" in finding["message"]) == (fault == "slow_device")


def test_without_a_driver_nothing_is_said(jobs):
    result = jobs.run("api/one_span.py", env={"OTEL_RESOURCE_ATTRIBUTES": "torch.gpu.uuid=GPU-1"})
    assert result.stderr == ""
