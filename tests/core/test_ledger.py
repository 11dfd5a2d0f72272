"""Where a step's time went. Only lower bounds are asserted, which a busy machine cannot break."""

import gc
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import save

import torch_otel
from support.models import both_recorders
from support.waits import join
from torch_otel import schema

DELAY = 0.3


class SlowToPickle:
    def __reduce__(self):
        time.sleep(DELAY)
        return int, ()


class SlowData(torch.utils.data.Dataset):
    def __init__(self, work):
        self.work = work

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.work()
        return 1


class SlowToCollect:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(DELAY)


def fetch(work=lambda: time.sleep(DELAY)):
    return list(torch.utils.data.DataLoader(SlowData(work)))


def collect():
    SlowToCollect()
    gc.collect()


def profile():
    with torch.profiler.profile(on_trace_ready=lambda _: time.sleep(DELAY)):
        pass


def compile_slowly():
    def backend(graph, inputs):
        time.sleep(DELAY)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def times_of(step):
    times = {name: step.get(key, 0) for name, key in schema.TIME_IN.items()}
    assert sum(times.values()) <= (step.end - step.start) / 1e9 + 1e-6
    return times


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("category", "work"),
    [
        ("input", fetch),
        ("gc", collect),
        ("gc", lambda: fetch(collect)),
        ("checkpoint", lambda: save(SlowToPickle(), "saved")),
        ("checkpoint", lambda: save(SlowToPickle(), "saved", _use_new_zipfile_serialization=False)),
        (
            "checkpoint",
            lambda: dcp.save({"value": SlowToPickle()}, checkpoint_id="saved", no_dist=True),
        ),
        ("profiler", profile),
        ("compile", compile_slowly),
    ],
)
@both_recorders
def test_time_goes_to_one_category_and_to_its_counter(record, category, work, native):
    record(native_tap=native)
    with torch_otel.step():
        work()
    times = times_of(record.spans.one("torch.step"))
    assert times[category] >= DELAY * 0.95
    assert record.total("torch.step.time", {"category": category}) == pytest.approx(times[category])
    step = record.spans.one("torch.step")
    assert record.total("torch.step.time") == pytest.approx((step.end - step.start) / 1e9)


def test_a_step_that_is_not_exported_is_counted(record):
    record(span_budget=0)
    for _ in range(200):
        with torch_otel.step():
            fetch(lambda: time.sleep(0.002))
    assert len(record.spans.named("torch.step")) < 200
    assert record.total("torch.step.time", {"category": "input"}) >= 0.4


@both_recorders
def test_a_fetch_between_steps_is_counted_apart(record, native):
    record(native_tap=native)
    for _ in range(2):
        fetch()
        with torch_otel.step():
            pass
    assert record.total("torch.between_steps.time", {"category": "input"}) >= DELAY
    assert record.total("torch.step.time", {"category": "input"}) == 0


def hold_the_gil_beside(call, seconds):
    until = time.monotonic() + seconds

    def spin():
        while time.monotonic() < until:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    while thread.is_alive():
        time.sleep(0)
    join(thread)


def evaluate(call, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        call()


@pytest.mark.parametrize(
    ("reason", "fault"),
    [
        ("input", lambda call, seconds: fetch(lambda: time.sleep(seconds))),
        ("unknown", lambda call, seconds: time.sleep(seconds)),
        ("extra_calls", evaluate),
        ("cpu_contention", hold_the_gil_beside),
    ],
)
@both_recorders
def test_a_slow_step_has_its_reason(record, reason, fault, native):
    record(native_tap=native)
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(1))
    began = time.monotonic()
    for number in range(41):
        with torch_otel.step():
            compiled(torch.ones(1))
            time.sleep(0.005)
            if number == 40:
                fault(lambda: compiled(torch.ones(1)), 2 * (time.monotonic() - began))
    (step,) = record.spans.having("torch.step.number", 40)
    assert step["torch.step.slow_reason"] == reason
    assert record.total("torch.step.slow.count", {"reason": reason}) >= 1


def test_without_the_tap_the_missing_categories_are_named(record, jobs):
    record(native_tap=False)
    with torch_otel.step():
        save(SlowToPickle(), "saved")
    step = record.spans.one("torch.step")
    missing = step["torch.step.missing_categories"]
    assert missing == ["collective"] and step.get("torch.step.time.collective") is None
    assert step["torch.step.time.checkpoint"] >= DELAY
    assert "counted as work: collective." in jobs.cli("report", jobs.runs).stdout
    assert record.total("torch_otel.missing") == 4


def test_a_failed_save_raises_as_before_and_ends_its_pause(record):
    record()
    with torch_otel.step():
        with pytest.raises(RuntimeError, match="does not exist"):
            save(1, "no/such/folder")
        fetch()
    assert times_of(record.spans.one("torch.step"))["input"] >= DELAY * 0.95
