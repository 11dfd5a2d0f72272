"""How many CPUs a process in a container can use, which the advice on workers depends on."""

import os

import pytest

from torch_otel.cgroups import usable_cpus


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("quota", "cpus"), [(None, 64), (250_000, 3), (10_000, 1), (9_000_000, 64)]
)
def test_the_quota_of_a_group_above_the_process_counts(tmp_path, monkeypatch, version, quota, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    if version == 1:
        membership, mount = "3:cpu,cpuacct:/pod/task\n0::/\n", "cgroup cgroup rw,cpu,cpuacct"
        limits = {"pod/cpu.cfs_quota_us": quota or -1, "pod/cpu.cfs_period_us": 100_000}
        limits |= {"pod/task/cpu.cfs_quota_us": -1, "pod/task/cpu.cfs_period_us": 100_000}
    else:
        membership, mount = "0::/pod/task\n", "cgroup2 cgroup2 rw"
        limits = {"pod/cpu.max": f"{quota or 'max'} 100000", "pod/task/cpu.max": "max 100000"}
    (tmp_path / "pod" / "task").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path} rw - {mount}\n")
    for name, limit in limits.items():
        (tmp_path / name).write_text(f"{limit}\n")
    assert usable_cpus(tmp_path) == cpus


def test_without_control_groups_every_allowed_cpu_counts(tmp_path):
    assert usable_cpus(tmp_path) == len(os.sched_getaffinity(0))
