"""Each step's time on the accelerator, from a few events and with no synchronisation."""

import time

from torch_otel_exporters.records import Attributes, SpanRecord

from .. import safety, schema
from .._torch import accelerator
from .._torch.recorder import DeviceStep, Recorder, StepEvents
from ..core.services import Adapter, Services
from ..core.steps.sampling import FIRST_STEPS
from ..core.steps.step import Step

_PATIENCE_NS, _PATIENCE_IN_A_STEP_NS = 10 * 10**9, 120 * 10**9


class DeviceTime(Adapter):
    """Turns the recorder's marks on once the job uses a device, and makes their spans.

    Results are collected when a step begins, and so only ever on the job's own threads.
    """

    def install(self, services: Services) -> None:
        self._services, self._steps = services, services.steps
        self._is_awaited, self._has_hooks = services.options.device_time, False
        if services.options.device_time:
            services.steps.starting.add(self._start_if_in_use)
            services.steps.exporting.add(self._add_span)
            services.device.captures_changed.add(self._tell_of_captures)
            services.recorders.replaced.add(self._start_again)

    def _start_if_in_use(self, _: bool) -> None:
        recorders, device_type = self._services.recorders, accelerator.type_in_use()
        if device_type is None or recorders.recorder is None:
            if self._steps.count >= FIRST_STEPS:  # once a second is enough from here on
                self._steps.starting.include(self._start_if_in_use, False)
            return
        recorders.wait()
        self._is_awaited = False
        self._steps.starting.include(self._start_if_in_use, False)
        self._tell_of_captures()
        if tap := recorders.tap:
            tap.time_device(device_type)
            if not self._has_hooks:
                self._has_hooks = True
                accelerator.mark_backward_and_waits(self._services.patches, tap)
        self._switch(is_on=not self._has_failed())

    def _start_again(self, _: Recorder) -> None:
        self._steps.starting.add(self._start_if_in_use)

    def _switch(self, is_on: bool) -> None:
        self._steps.device = self._services.recorders.tap if is_on else None
        self._steps.ledger.is_in_device_time = is_on
        self._services.output.add_facts({schema.STEP_CLOCK: "device" if is_on else "host"})

    def _give_up(self) -> None:
        self._steps.judge_batch()
        self._switch(is_on=False)
        self._steps.stop_waiting_for_device(list(self._steps.on_device))

    def _has_failed(self) -> bool:
        tap = self._services.recorders.tap
        failure = tap.device_failure().partition("\n")[0] if tap else "it needs our C++ extension"
        if failure:
            safety.say_once(f"steps are not timed on the device: {failure}")
        return bool(failure)

    def _tell_of_captures(self) -> None:
        device = self._services.device
        if tap := self._services.recorders.tap:
            with device.no_new_capture:
                tap.set_capturing(bool(device.captures))

    def tick(self, is_once_a_second: bool) -> None:
        """A job that has gone idle collects nothing, so its last steps keep their host time."""
        steps = self._steps
        if is_once_a_second and self._is_awaited and accelerator.type_in_use():
            steps.starting.add(self._start_if_in_use)
        if not (is_once_a_second and steps.device):
            return
        if self._has_failed():
            self._give_up()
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
                self._give_up()
            if (
                not steps.on_device
                or self._services.device.captures
                or time.monotonic() > give_up_at
            ):
                break
            time.sleep(0.002)

    def after_fork(self) -> None:
        self._is_awaited = self._services.options.device_time
        self._steps.starting.include(self._start_if_in_use, self._is_awaited)

    def _add_span(self, step: Step, _: StepEvents | None) -> None:
        timed, tracer = step.on_device, self._services.tracer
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
    phases = {key: getattr(timed, name) for name, key in schema.DEVICE_IN.items()}
    nanoseconds |= phases if any(phases.values()) else {}
    return {key: time / 1e9 for key, time in nanoseconds.items() if time >= 0}
