"""The two ends of a process: the time before its first step, and how it ends."""

import os
import time

from torch_otel_exporters import children
from torch_otel_exporters.records import SpanRecord

from .. import schema
from .._torch import flight_recorder
from ..core.services import Adapter, Services
from ..core.steps.step import Step
from ..core.tracing import clock


def _process_start() -> int | None:
    """In monotonic nanoseconds, to the kernel's 10 ms."""
    if ticks := children.stat_field("self", children.START_TIME):
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(ticks) / os.sysconf("SC_CLK_TCK")
        return time.monotonic_ns() - int(age * 1e9)
    return None


class Lifetime(Adapter):
    def install(self, services: Services) -> None:
        self._services = services
        # After an earlier session, the time since the start is not start-up.
        services.steps.ended.include(self._step_ended, services.output.is_first_session)
        services.crashed.add(self._crashed)
        services.ending_in_order.add(self._ending_in_order)

    def _ending_in_order(self, is_certain: bool) -> None:
        """Without this span, a last step that failed would be taken for the program's end."""
        steps, tracer, courier = (
            self._services.steps,
            self._services.tracer,
            self._services.output.courier,
        )
        attributes, now = steps.identity.attributes, clock.now()
        if steps.judge.has_failed_step and is_certain:
            tracer.start(schema.EXIT, None, None, attributes, important=True).end()
        elif steps.judge.has_failed_step and courier:
            ids = tracer.new_trace().trace_id, tracer.new_span_id(), 0
            courier.send_if_exit_is_clean(SpanRecord(*ids, schema.EXIT, now, now, attributes))

    def _step_ended(self, step: Step) -> None:
        """Only now is it known that an automatic step was one."""
        steps = self._services.steps
        if step.is_step and steps.ended.pop(self._step_ended, False) is None:
            started = _process_start()
            if started is not None and (start := started + step.clock_offset) < step.start_time:
                span = self._services.tracer.start(
                    schema.STARTUP, None, start, steps.identity.attributes, important=True
                )
                span.end(step.start_time)

    def _crashed(self, error: BaseException) -> None:
        steps = self._services.steps
        facts = flight_recorder.state_now() if self._services.output.identity.is_distributed else {}
        if steps.automatic and steps.count:
            steps.automatic.set_attributes(facts)
            return
        facts |= steps.identity.attributes
        span = self._services.tracer.start(schema.CRASH, None, None, facts, important=True)
        span.note_exception(error)
        span.end()
