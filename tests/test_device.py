"""Each test runs on the test device, and on CUDA where there is one."""

import json

import pytest
import torch

import torch_otel
from support import devices
from support.devices import need_two, only_cuda, only_simulated
from support.jobs import line_of, our_lines

HOST_TIME = {"TORCH_OTEL_DEVICE_TIME": "0"}


def on_host(jobs, key):
    """What timed_steps.py itself measured in each step."""
    return [step[key] for step in json.loads((jobs.folder / "host.json").read_text())]


def findings_about(jobs, steps):
    """All but the slow_steps findings that name none of these steps."""
    found = jobs.findings()
    return [f for f in found if f["kind"] != "slow_steps" or set(f["steps"]) & set(steps)]


def on_time(jobs):
    return {number for number, late in enumerate(on_host(jobs, "late")) if late < 0.005}


def slow_steps(jobs):
    slow = jobs.spans.named("torch.step").having("torch.step.slow", True)
    # A busy machine can delay the host while the device is idle, as it is just after a sync.
    late = on_host(jobs, "late")
    slow = [s for s in slow if s["torch.device.duration"] - late[s["torch.step.number"]] > 0.1]
    return {step["torch.step.number"]: step["torch.step.slow_reason"] for step in slow}


def test_device_time_is_the_planted_time_and_costs_no_sync(jobs, device):
    before, after, _ = json.loads(jobs.run("device/timed_steps.py", "none").stdout)
    found = jobs.spans
    timed = found.named("torch.device_step")
    assert [found.parent_of(span)["torch.step.number"] for span in timed] == list(range(60))
    # Around a sync the device is idle, so the host's time to wake up and launch shows.
    ahead = on_host(jobs, "ahead")
    behind = [span for span, seconds in zip(timed, ahead, strict=True) if seconds > 0.005]
    times = [span["torch.device.time"] for span in behind]
    assert times and times == pytest.approx([0.02] * len(behind), rel=0.02)
    assert sum(span["torch.device.starved"] for span in behind) < 0.01
    assert found.parent_of(timed[ahead.index(max(ahead))])["torch.device.lag"] > max(ahead) * 0.7
    leaving, left = on_host(jobs, "left")[59]
    assert leaving - 0.05 < timed[59].end / 1e9 < left + 0.05
    assert slow_steps(jobs) == {} and findings_about(jobs, on_time(jobs)) == []
    assert not jobs.report()["host_time_only"]
    if device == "sim":
        assert after["syncs"] - before["syncs"] == 6 and after["events_destroyed"] == 0
        assert after["events_made"] <= 24


@pytest.mark.parametrize(
    ("fault", "slow"), [("device", {45: "device"}), ("sleep", {40: "unknown"})]
)
def test_the_device_is_blamed_only_for_work_that_was_queued_on_it(jobs, device, fault, slow):
    jobs.run("device/timed_steps.py", fault)
    assert slow_steps(jobs) == slow
    (finding,) = findings_about(jobs, on_time(jobs) | slow.keys())
    assert dict.fromkeys(finding["steps"], finding["reason"]).items() >= slow.items()
    late = sum(on_host(jobs, "late")[number] for number in finding["steps"])
    assert 0.32 < finding["seconds"] < 0.48 + late


def test_without_device_time_the_report_distrusts_host_time(jobs, device):
    before, after, _ = json.loads(jobs.run("device/timed_steps.py", "none", env=HOST_TIME).stdout)
    assert not jobs.spans.named("torch.device_step")
    assert device == "cuda" or after["events_made"] == before["events_made"]
    (finding,) = findings_about(jobs, on_time(jobs) & set(range(9, 60, 10)))
    assert (finding["kind"], finding["period"]) == ("host_time", 10)
    assert "host time, which cannot be trusted" in jobs.cli("report").stdout


@only_simulated
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("broken", "illegal memory access"),
        *((f"clock={x}", "cannot be true") for x in ("-1", "1e4", "nan")),
    ],
)
def test_a_device_error_or_a_false_reading_ends_the_timing_and_not_the_job(
    jobs, device, fault, cause
):
    result = jobs.run("device/timed_steps.py", fault)
    (line,) = [line for line in our_lines(result.stderr) if "not timed" in line]
    assert cause in line
    assert len(jobs.spans.named("torch.step")) == 60
    assert all(0 < s["torch.device.time"] < 60 for s in jobs.spans.named("torch.device_step"))


@only_simulated
def test_a_capture_that_we_cannot_see_is_not_spoilt(jobs, device):
    _, after, _ = json.loads(jobs.run("device/timed_steps.py", "unseen capture").stdout)
    assert after["calls_in_capture"] > 0 == after["captures_spoilt"]
    assert len(jobs.spans.named("torch.device_step")) == 60


def test_a_marked_wait_stays_in_the_programs_graphs(jobs, device):
    assert jobs.run("device/compiled_wait.py").stdout == "True 3 2.0\n"


def test_a_wait_of_the_programs_own_still_reaches_its_base(jobs, device):
    assert jobs.run("device/own_work_class.py").stdout == "1 True\n"


def test_without_the_tap_steps_keep_their_host_time(jobs, device):
    result = jobs.run("device/timed_steps.py", "none", env={"TORCH_OTEL_NATIVE_TAP": "0"})
    assert "it needs our C++ extension" in result.stderr and jobs.report()["host_time_only"]


@pytest.mark.integration
@pytest.mark.parametrize("fetch", ["fetch in the step", "fetch between steps"])
def test_each_fault_is_blamed_on_its_rank_and_step_with_hosts_ahead(jobs, device, fetch):
    need_two(device)
    jobs.torchrun(devices.FOLDER / "two_ranks.py", "device", "input", "recompile", fetch)
    # Each fault takes 0.5 s or more. A busy machine's short delays can add up to as much.
    every = jobs.spans.named("torch.step")
    long = {s["torch.step.number"] for s in every if s["torch.device.duration"] > 0.4}
    blamed = {
        (f["kind"], f["rank"], f.get("reason") or f["cause"], step)
        for f in jobs.findings()
        for step in f.get("steps", [f.get("step")])
        if f["seconds"] > 0.2 and (f["kind"] != "slow_steps" or step in long)
    }
    assert blamed == {
        ("slow_steps", 1, "device", 25),
        ("slow_steps", 1, "input", 44),
        ("rank_stall", 1, "shape", 63),
    }
    steps = jobs.spans.named("torch.step").having("torch.step.number", 44)
    waiting = next(s for s in steps if s.resource["torch.distributed.rank"] == 0)
    assert waiting["torch.step.slow_reason"] == "collective"
    assert waiting["torch.device.collective"] > 0.5 > 0.01 > waiting["torch.device.starved"]


@pytest.mark.integration
def test_a_slow_device_makes_a_straggler(jobs, device):
    need_two(device)
    jobs.torchrun(devices.FOLDER / "two_ranks.py", "straggler")
    (finding,) = findings_about(jobs, steps=())
    assert (finding["kind"], finding["rank"], finding["reason"]) == ("straggler", 1, "device")
    assert finding["ratio"] == pytest.approx(1.5, rel=0.02)


@pytest.mark.integration
def test_in_host_time_a_stall_is_found_at_the_peers_next_sync(jobs, device):
    need_two(device)
    jobs.torchrun(devices.FOLDER / "two_ranks.py", "recompile", env=HOST_TIME)
    (stall,) = jobs.findings("rank_stall")
    assert (stall["rank"], stall["step"], stall["waiting_ranks"]) == (1, 63, [0])
    costly = [f for f in findings_about(jobs, range(63, 70)) if f["seconds"] > 0.3]
    assert {f["kind"] for f in costly} == {"rank_stall"}


def test_nothing_touches_the_device_during_a_capture(jobs, device):
    result = jobs.run("device/captures.py")
    assert device == "cuda" or json.loads(result.stdout)["calls_in_capture"] == 0
    found = jobs.spans
    assert len(found.named("torch.step")) == 5
    timed = {
        found.parent_of(span)["torch.step.number"] for span in found.named("torch.device_step")
    }
    assert 4 in timed and not timed & {2, 3}
    assert found.named("aten::cos") and not found.named("aten::tan")
    assert "a graph capture was open" in result.stderr


def test_a_step_that_is_one_graph_is_told_how_to_mark_itself(jobs, device):
    result = jobs.run("device/captured_step.py")
    (finding,) = jobs.findings("cuda_graphs")
    assert "with torch_otel.step(): graph.replay()" in finding["fix"] in result.stderr


def test_marked_replays_are_timed(jobs, device):
    result = jobs.run("device/captured_step.py", "marked")
    assert not jobs.findings("cuda_graphs") and "captured" not in result.stderr
    times = jobs.spans.named("torch.device_step").values("torch.device.time")
    # A host that is late can only lengthen a step.
    assert len(times) == 5 and min(times) == pytest.approx(0.01, rel=0.05)


def test_backward_stays_under_the_users_span(jobs, device):
    jobs.run("device/backward.py", "spans")
    found = jobs.spans
    compiles = found.having("torch.compile.kind", "backward")
    if torch.__version__ >= (2, 13):
        assert [found.parent_of(span).name for span in compiles] == ["no step", "in a step"]
    paths = [[s.name for s in found.ancestors(span)][-2:] for span in found.named("in_backward")]
    assert paths == [["in a step", "torch.step"], ["in a window", "torch.step"]]
    assert found.ancestors(found.one("aten::sinh"))[-2].name == "in a window"


def test_an_optimizer_inside_backward_leaves_the_step_on_its_thread(jobs, device):
    jobs.run("device/backward.py", "optimizer")
    found = jobs.spans
    numbers = [found.parent_of(span)["torch.step.number"] for span in found.named("forward")]
    assert numbers == [0, 1, 2, 3] and not found.named("torch.compiled_call")
    assert not any(found.named("torch.step").values("torch.step.missing_categories"))


def test_a_profile_on_our_thread_uses_the_jobs_device_and_no_other(jobs, device):
    need_two(device)
    is_first_in_use, second = json.loads(jobs.run("device/second_device.py").stdout)
    assert not is_first_in_use and jobs.spans.named("aten::sin")
    assert device == "cuda" or second["syncs"] > 0
    assert jobs.total("torch.cuda.memory.allocated", {"torch.gpu.device": 1}) > 0


@only_simulated
def test_a_blocked_memory_poll_stops_neither_the_job_nor_its_metrics(jobs, device):
    jobs.run("device/stuck_allocator.py")
    assert jobs.total("torch.step.duration") == 25


def test_a_failing_memory_poll_is_given_up(record, monkeypatch, caplog):
    def refuse(index):
        raise RuntimeError("this allocator keeps no totals")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    record(native_tap=False)
    with torch_otel.step():
        pass
    assert record.total("torch.step.duration") == 1
    assert "memory is not reported: this allocator keeps no totals" in caplog.text


def test_a_device_tensor_as_an_attribute_causes_no_synchronisation(jobs, device):
    assert jobs.run("device/values.py").stdout == "true\n"
    wanted = f"Tensor(shape=[4], dtype=torch.float32, device={device}:0)"
    assert jobs.spans.one("work")["loss"] == wanted


def test_a_skipped_graph_has_its_reason_and_the_fix_removes_it(jobs, device):
    jobs.run("device/skipped_graphs.py")
    forward = jobs.spans.having("torch.compile.kind", "forward")  # CUDA has recordings too
    compiles = {span["code.function.name"]: span for span in forward}
    for name, reason in (("mutates", "mutated inputs"), ("on_cpu", "cpu device")):
        assert f"due to {reason}" in compiles[name]["torch.cuda_graph.skip_reason"]
        assert reason not in compiles[f"{name}_fixed"].get("torch.cuda_graph.skip_reason", "")
    assert "skipped_graphs.py:" in compiles["on_cpu"]["torch.cuda_graph.skip_location"]
    fixes = {f["function"]: f["fix"] for f in jobs.findings("cuda_graphs")}
    assert "Return the new value" in fixes["mutates"] and "Move that tensor" in fixes["on_cpu"]


def test_late_recordings_are_compiles_with_a_cause_for_the_alert(jobs, device):
    jobs.run("device/recordings.py")
    (finding,) = jobs.findings("cuda_graphs")
    assert finding["message"] == "scaled was recorded as a CUDA graph 5 times; 3 after warm-up."
    assert "Pad the inputs" in finding["fix"]
    late = {"torch.compile.after_warmup": True, "torch.compile.cause": "cuda_graph"}
    assert jobs.total("torch.compile.count", late) >= 3
    assert jobs.spans.named("torch.step")[-1]["torch.step.time.compile"] > 0


def test_padded_inputs_are_not_recorded_again(jobs, device):
    jobs.run("device/recordings.py", "padded")
    assert jobs.spans.having("torch.cuda_graph.recording", 2) and not jobs.findings("cuda_graphs")


def test_doctor_proves_what_the_device_can_do(jobs, device):
    lines = jobs.run("device/doctor.py", status=None).stdout.splitlines()
    verdicts = {line[6:].partition(":")[0]: line[:5].strip() for line in lines}
    assert (verdicts["device time"], verdicts["graph capture"]) == ("ok", "ok")
    # The test device has no profiler of its own, which the check must notice.
    assert verdicts["profile window"] == ("ok" if device == "cuda" else "FAIL")
    assert lines[2] == "```text" and lines[-1] == "```"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without one")
def test_doctor_says_when_there_is_no_accelerator(jobs):
    assert "FAIL  torch sees no accelerator" in jobs.cli("doctor", "--device", status=1).stdout


@only_cuda
def test_we_never_initialise_cuda(jobs, device):
    assert jobs.run("core/cpu_step.py").stdout == "False\n"


@only_cuda
def test_kernels_hang_under_their_launch_and_name_their_graph(jobs, device):
    jobs.run("device/values.py", "profile")
    found = jobs.spans
    kernels = found.having("torch.kineto.category", "kernel")
    launches = {found.parent_of(kernel)["torch.kineto.category"] for kernel in kernels}
    assert launches <= {"cuda_runtime", "cuda_driver"}
    assert {kernel.trace for kernel in kernels} == {found.one("torch.step").trace}
    assert any(kernel.get("torch.compile.id") == "0/0" for kernel in kernels)
    assert found.one("torch.gpu_summary")["torch.gpu.busy"] > 0
    assert found[-1].resource["torch.gpu.uuid"].startswith("GPU-")


def test_a_window_notes_the_line_of_each_sync(jobs, device):
    lines = json.loads(jobs.run("device/sync_lines.py").stdout)
    assert [line.rpartition("/")[2] for line in lines] == ["sync_lines.py:14", "sync_lines.py:15"]


@pytest.mark.parametrize("kind", ["starved", "hidden", "waiting"])
def test_host_work_costs_only_while_the_device_is_starved(jobs, device, kind):
    jobs.run("device/host_work.py", kind)
    costs = jobs.findings("steady_cost")
    expected = [line_of("device/host_work.py", "host work")] if kind == "starved" else []
    assert [cost["location"] for cost in costs] == expected


def test_without_device_time_host_work_is_named_but_not_priced(jobs, device):
    jobs.run("device/host_work.py", "starved", env=HOST_TIME)
    (finding,) = [f for f in jobs.findings() if f["kind"] in ("steady_cost", "host_time")]
    assert (finding["kind"], finding["seconds"]) == ("host_time", 0)
    assert finding["location"] == line_of("device/host_work.py", "host work")


@only_cuda
@pytest.mark.parametrize("cause", ["growth", "fragmentation", "large_batch"])
def test_why_the_device_ran_out_of_memory(jobs, device, cause):
    jobs.run("device/out_of_memory.py", cause, status=1)
    finding = jobs.findings()[0]
    assert (finding["kind"], finding["cause"]) == ("out_of_memory", cause)
    if cause == "growth":
        assert finding["bytes_per_step"] == pytest.approx(16 << 20, rel=0.25)
    if cause == "fragmentation":
        name, value = finding["fix"].split("`")[1].split("=")
        jobs.run("device/out_of_memory.py", cause, env={name: value})
