"""`torch-otel doctor --device`: device time, a profile window and a graph capture, for real."""

import platform
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .. import api, safety, schema, scopes
from .._torch import device_self_test
from .._torch.device_self_test import Workload
from .common import FAIL, NOTE, OK, Check

_STEPS, _TOLERANCE = 10, 0.05
_BACKGROUND_ROUND = 1.2  # In this many seconds, each of our background tasks has run once.


def _spans_of(work: Callable[[], object]) -> list[Any]:
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"device_time": True, "span_budget": 1, "run_id": "doctor"}
        api.instrument(span_exporter=exporter, output_dir=folder, **options)
        try:
            work()
            api.flush(30)
        finally:
            api.uninstrument()
    return list(exporter.get_finished_spans())


def _step(workload: Workload) -> None:
    with scopes.step():
        workload.launch()


def _check_timing(workload: Workload) -> Check:
    measured = []

    def work() -> None:
        _step(workload)
        measured.append(workload.seconds_on_device(_STEPS, lambda: _step(workload)))

    timed = [span.attributes for span in _spans_of(work) if span.name == schema.DEVICE_STEP][1:]
    if len(timed) != _STEPS:
        return FAIL, f"device time: {len(timed)} of {_STEPS} steps were timed"
    ours = sum(facts[schema.DEVICE_TIME] for facts in timed)
    ours += sum(facts[schema.DEVICE_STARVED] for facts in timed[1:])
    text = f"device time: {_STEPS} steps took {ours * 1e3:.1f} ms by our events, "
    text += f"and {measured[0] * 1e3:.1f} ms between two synchronisations"
    return OK if abs(ours / measured[0] - 1) <= _TOLERANCE else FAIL, text


def _check_window(workload: Workload) -> Check:
    def work() -> None:
        with scopes.step(), scopes.profile():
            workload.launch()

    spans = _spans_of(work)
    step = next(span for span in spans if span.name == schema.STEP)
    inside = [s.attributes for s in spans if s.context.trace_id == step.context.trace_id]
    events = sum(schema.CATEGORY in facts for facts in inside)
    busy = sum(facts.get(schema.GPU_BUSY, 0.0) for facts in inside)
    if not events:
        return FAIL, "profile window: it gave no events under its step"
    if not busy:
        return (
            FAIL,
            f"profile window: {events} host events, but torch's profiler saw no device work",
        )
    return (
        OK,
        f"profile window: {events} events under the step, and {busy * 1e3:.1f} ms of device work",
    )


def _check_capture(workload: Workload) -> Check:
    def empty_step() -> None:
        with scopes.step():
            time.sleep(_BACKGROUND_ROUND / 2)

    def during_capture() -> None:
        empty_step()
        other = threading.Thread(target=empty_step)
        other.start()
        other.join()

    def work() -> None:
        _step(workload)  # its result is still to be collected during the capture
        results.append(workload.replay_is_right(during_capture))
        _step(workload)

    results: list[bool | None] = []
    timed = sum(span.name == schema.DEVICE_STEP for span in _spans_of(work))
    if results == [None]:
        return NOTE, "graph capture: this torch has no graphs for the device"
    if not results[0]:
        return FAIL, "graph capture: the replay gave a wrong result"
    text = f"graph capture: it replayed rightly, and {timed} steps were timed: 2 lay outside it"
    return OK if timed == 2 else FAIL, text


def checks() -> Iterator[Check]:
    yield OK, f"torch-otel {schema.VERSION} on {platform.platform()}"
    device_type = device_self_test.available_type()
    if device_type is None:
        yield FAIL, "torch sees no accelerator"
        return
    try:
        workload = Workload(device_type)
        yield OK, f"device: {workload.describe()}"
    except RuntimeError as error:
        yield FAIL, f"device: {error}"
        return
    for subject, check in (
        ("device time", _check_timing),
        ("profile window", _check_window),
        ("graph capture", _check_capture),
    ):
        try:
            yield check(workload)
        except RuntimeError as error:
            yield FAIL, f"{subject}: {error}"
    yield from ((FAIL, f"internal error in {where}") for where in safety.errors)
