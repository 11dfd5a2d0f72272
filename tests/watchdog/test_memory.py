"""Memory that grows, the limits that it grows towards, and deaths for want of it."""

import json
import signal

import pytest
import torch

from support.findings import on_any_machine
from support.simulation import Rank
from torch_otel import schema
from torch_otel._torch import out_of_memory
from torch_otel.watchdog.memory_limits import MemoryLimits
from torch_otel_exporters.records import LogRecord

LEAK, MIB, GIB = "watchdog/leak.py", 1 << 20, 1 << 30


def test_growth_is_given_in_bytes_a_step_with_the_step_at_which_memory_runs_out(jobs):
    jobs.run(LEAK)
    (growth,) = jobs.findings("memory_growth")
    assert growth["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.1)
    assert growth["runs_out_at_step"] > 100


def test_a_kill_after_growth_is_one_finding_that_names_the_signal(jobs):
    jobs.run(LEAK, "killed", status=-signal.SIGKILL)
    (death,) = on_any_machine(jobs.findings())
    assert death["kind"] == "out_of_memory" and "probably" in death["message"]
    assert death["signal"] == "SIGKILL" and death["bytes_per_step"] == pytest.approx(
        4 * MIB, rel=0.1
    )


def test_a_kill_without_evidence_is_not_blamed_on_memory(jobs):
    jobs.run(LEAK, "killed", "flat", status=-signal.SIGKILL)
    assert [finding["kind"] for finding in on_any_machine(jobs.findings())] == ["interrupted"]


@pytest.mark.parametrize(
    ("mebibytes_at", "expected"),
    [
        (lambda step: 500 + 2 * step + 300 * (step % 7 > 3), [(2 * MIB, 1500)]),
        (lambda step: 500 + 900 * (step > 500), []),  # at once
        (lambda step: 500 + 2 * min(step, 400), []),  # a cache that has filled
        (lambda step: 500 + step / 100, []),
    ],
)
def test_only_steady_growth_is_a_finding(jobs, mebibytes_at, expected):
    rank, readings = Rank(0, 1), []
    for step in range(1001):
        rank.step()
        if step % 10 == 0:
            readings += [rank.now // 10**6, step, 1024, int(mebibytes_at(step) * 1024), 0]
    room = {schema.MEMORY_LIMIT: 8 * GIB, schema.MEMORY_LEFT: 1000 * MIB}
    rank.write(
        jobs.runs, logs=[LogRecord(rank.now, "", {schema.MEMORY_READINGS: readings, **room})]
    )
    found = jobs.findings()
    assert [(f["bytes_per_step"], f["runs_out_at_step"]) for f in found] == expected
    assert all(finding["memory"] == "workers" for finding in found)


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_limit_above_the_process_counts_and_cached_files_are_room(tmp_path, version):
    limit, usage, kills, prefix = [
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_"),
        ("memory.max", "memory.current", "memory.events", ""),
    ][version - 1]
    kind = ["cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"][version - 1]
    files = {
        "proc/meminfo": f"MemTotal: {64 * MIB} kB\nMemAvailable: {60 * MIB} kB\n",
        "proc/7/cgroup": ["4:memory:/pod/job/task\n0::/\n", "0::/pod/job/task\n"][version - 1],
        "proc/7/mountinfo": f"40 36 0:36 /pod {tmp_path}/groups rw shared:1 - {kind}\n",
        f"groups/job/{limit}": str(8 * GIB),
        f"groups/job/{usage}": str(7 * GIB),
        "groups/job/memory.stat": f"{prefix}active_file {GIB}\n{prefix}inactive_file {GIB}\n",
        f"groups/job/task/{limit}": [str(2**63 - 4096), "max"][version - 1],
        f"groups/job/task/{kills}": "oom_kill_disable 0\noom_kill 2\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = MemoryLimits(7, tmp_path / "proc")
    assert (limits.room(), limits.kills()) == ((8 * GIB, 3 * GIB), 2)


def device_error(requested, allocated, unused):
    """With the wording of the caching allocator of torch 2.11."""
    return torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {requested}. GPU 0 has a total capacity of 80.00 GiB of "
        f"which 512.00 MiB is free. Process 1 has 79.50 GiB memory in use. Of the allocated memory {allocated} "
        f"is allocated by PyTorch, and {unused} is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        (("2.00 GiB", "60.00 GiB", "19.00 GiB"), "fragmentation"),
        (("30.00 GiB", "78.00 GiB", "100.00 MiB"), "large_batch"),
        (("2.00 GiB", "10.00 GiB", "0 bytes"), "held_elsewhere"),
    ],
)
def test_a_devices_error_is_explained_from_the_allocators_figures(jobs, figures, cause):
    assert out_of_memory.figures(device_error(*figures))["free"] == 512 * MIB
    rank = Rank(0, 1)
    for _ in range(30):
        rank.step()
    rank.step(error=device_error(*figures))
    rank.write(jobs.runs)
    (finding,) = json.loads(jobs.cli("report", "--json").stdout)["findings"]
    assert (finding["kind"], finding["cause"]) == ("out_of_memory", cause)
