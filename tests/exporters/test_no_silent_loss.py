"""What is not delivered comes later, or is told of."""

import fcntl
import os

import pytest

import torch_otel
from support import spans
from torch_otel_exporters.courier import abandoned_spools


def step_and_flush(timeout=120):
    with torch_otel.step():
        pass
    return torch_otel.flush(timeout)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_every_signal_resumes_after_a_404(receiver, tmp_path, from_the_start):
    torch_otel.instrument(endpoint=receiver.url, protocol=receiver.protocol, spool_dir=tmp_path)
    assert from_the_start or step_and_flush()
    receiver.fault, attempts = 404, receiver.attempts["metrics"]
    while not step_and_flush(0.5) and receiver.attempts["metrics"] < attempts + 2:
        pass
    assert not step_and_flush(0.5)
    receiver.fault = None
    step_and_flush()
    assert step_and_flush()
    steps = spans.total(receiver.requests, "torch.step.duration")
    numbers = receiver.spans.named("torch.step").values("torch.step.number")
    assert steps == max(numbers) + 1
    assert from_the_start or len(numbers) >= min(steps, 20)


def test_a_flush_fails_if_only_the_metrics_are_refused(receivers, monkeypatch, tmp_path):
    taking, refusing = receivers().start(), receivers().start()
    refusing.fault = 401
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", taking.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", f"{refusing.url}/v1/metrics")
    torch_otel.instrument(spool_dir=tmp_path)
    assert not step_and_flush() and taking.spans.one("torch.step")


def leave_spool(root, run, age):
    folder = root / run / "1-a"
    folder.mkdir(parents=True)
    file = folder / "000000000001-traces-7-routine.v1.pb"
    file.write_bytes(bytes(15_000))
    os.utime(file, (1e9 - age, 1e9 - age))
    return folder


def test_the_oldest_spools_that_nobody_sends_are_pruned_and_named(jobs, receiver):
    root = jobs.folder / "spools"
    folders = [leave_spool(root, f"run{age}", age) for age in range(5)]
    in_use = os.open(folders[4], os.O_RDONLY)
    fcntl.flock(in_use, fcntl.LOCK_EX)
    limits = {"TORCH_OTEL_SPOOL_DIR": str(root), "TORCH_OTEL_SPOOL_MB": "0.01"}
    result = jobs.python("-c", "import torch_otel as t; t.instrument()", env=receiver.env | limits)
    os.close(in_use)
    assert abandoned_spools.ROOM * 0.01 * 2**20 // 15_000 == 2
    assert sorted(folder.name for folder in root.iterdir()) == ["run0", "run1", "run4"]
    assert "the oldest was deleted: 14 spans, from run3, run2" in result.stderr
