"""Each step's time on the accelerator, from a few events and with no synchronisation."""

import time

from torch_otel_exporters.records import Attributes, SpanRecord

from .. import safety, schema
from .._torch import accelerator
from .._torch.recorder import DeviceStep, Recorder, StepEvents
from ..core.services import Adapter, Host
from ..core.steps.step import Step

_PATIENCE_NS, _PATIENCE_IN_A_STEP_NS = 10 * 10**9, 120 * 10**9


class DeviceTime(Adapter):
    """Turns the recorder's marks on once the job uses a device, and makes their spans.

    Results are collected when a step begins, and so only ever on the job's own threads.
    """

    def install(self, host: Host) -> None:
        self._host, self._steps = host, host.steps
        if host.options.device_time:
            host.steps.starting.add(self._start_if_in_use)
            host.steps.exporting.add(self._add_span)
            host.device.captures_changed.add(self._tell_of_captures)
            host.recording.replaced.add(self._start_again)

    def _start_if_in_use(self, _: bool) -> None:
        recording, device_type = self._host.recording, accelerator.type_in_use()
        if device_type is None or recording.recorder is None:
            return
        recording.wait()
        self._steps.starting.include(self._start_if_in_use, False)
        self._tell_of_captures()
        if recording.tap:
            recording.tap.time_device(device_type)
        self._switch(is_on=not self._has_failed())

    def _start_again(self, _: Recorder) -> None:
        self._steps.starting.add(self._start_if_in_use)

    def _switch(self, is_on: bool) -> None:
        self._steps.device = self._host.recording.tap if is_on else None
        self._steps.ledger.is_in_device_time = is_on
        self._host.output.add_facts({schema.STEP_CLOCK: "device" if is_on else "host"})

    def _has_failed(self) -> bool:
        tap = self._host.recording.tap
        failure = tap.device_failure().partition("\n")[0] if tap else "it needs our C++ extension"
        if failure:
            safety.say_once(f"steps are not timed on the device: {failure}")
        return bool(failure)

    def _tell_of_captures(self) -> None:
        device = self._host.device
        if tap := self._host.recording.tap:
            with device.no_new_capture:
                tap.set_capturing(bool(device.captures))

    def tick(self, is_slow_beat: bool) -> None:
        """A job that has gone idle collects nothing, so its last steps keep their host time."""
        steps = self._steps
        if not (is_slow_beat and steps.device):
            return
        if not steps.on_device and self._has_failed():
            self._switch(is_on=False)
        patience = _PATIENCE_IN_A_STEP_NS if steps.open else _PATIENCE_NS
        patience = max(patience, 30 * steps.sampler.typical)
        waiting = list(steps.on_device.values())
        steps.stop_waiting_for_device(s.token for s in waiting if s.now() - s.end_time > patience)

    def flush(self, deadline: float) -> None:
        steps = self._steps
        give_up_at = (time.monotonic() + deadline) / 2  # the rest is for the delivery
        while device := steps.device:
            steps.take_device_times(device.start_on_device(0))
            if self._has_failed():
                steps.judge_batch()
                self._switch(is_on=False)
            if not steps.on_device or self._host.device.captures or time.monotonic() > give_up_at:
                break
            time.sleep(0.002)

    def after_fork(self) -> None:
        if self._host.options.device_time:
            self._steps.starting.add(self._start_if_in_use)

    def _add_span(self, step: Step, _: StepEvents | None) -> None:
        timed, tracer = step.on_device, self._host.tracer
        if timed is None:
            return
        start, attributes = timed.start + step.clock_offset, _attributes(timed)
        place = {
            schema.DEVICE_LAG: (start - step.start_time) / 1e9,
            schema.DEVICE_DURATION: timed.duration / 1e9,
        }
        step.add_defaults(attributes | place)
        if step.sampled and step.anchor.quota.left > 0:
            step.anchor.quota.spend(1)
            ids = step.trace_id, tracer.new_span_id(), step.span_id
            span = SpanRecord(*ids, schema.DEVICE_STEP, start, start + timed.duration, attributes)
            tracer.emit([span], bool(step.slow_reason), step.outer_context)


def _attributes(timed: DeviceStep) -> Attributes:
    starved = timed.input + timed.paused
    nanoseconds = {
        schema.DEVICE_TIME: timed.duration - starved,
        schema.DEVICE_STARVED: timed.starved_before + starved,
        schema.DEVICE_COLLECTIVE: timed.collective,
        schema.DEVICE_QUEUED: timed.queued,
    }
    return {key: time / 1e9 for key, time in nanoseconds.items() if time >= 0}
