"""The two ends of a process: the time before its first step, and how it ends."""

import dis
import itertools
import os
import sys
import time
import traceback

from torch_otel_exporters import children
from torch_otel_exporters.records import SpanRecord

from .. import schema
from .._torch import flight_recorder, importing
from ..core.services import Adapter, Services
from ..core.steps.step import Step
from ..core.tracing import clock
from ..user_code import is_users_file


def _process_start() -> int | None:
    """In monotonic nanoseconds, to the kernel's 10 ms."""
    if ticks := children.stat_field("self", children.START_TIME):
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(ticks) / os.sysconf("SC_CLK_TCK")
        return time.monotonic_ns() - int(age * 1e9)
    return None


def _has_only_imported() -> bool:
    """Whether the program has so far done nothing but import modules and define things."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    own = [frame for frame in frames if is_users_file(frame.f_code.co_filename)]
    for frame in own:
        done = itertools.takewhile(
            lambda step, last=frame.f_lasti: step.offset < last,  # type: ignore[misc]
            dis.get_instructions(frame.f_code),
        )
        names = [step.opname for step in done]
        calls = sum(name.startswith("CALL") and "INTRINSIC" not in name for name in names)
        if calls > names.count("LOAD_BUILD_CLASS"):
            return False
    return bool(own)


class Lifetime(Adapter):
    def install(self, services: Services) -> None:
        self._services, self._installed_at = services, time.monotonic_ns()
        self._has_only_imported = services.output.is_first_session and _has_only_imported()
        self._importing_torch = importing.nanoseconds_to_import.get("torch", 0)
        # After an earlier session, the time since the start is not start-up.
        services.steps.ended.include(self._step_ended, services.output.is_first_session)
        services.crashed.add(self._crashed)
        services.ending_in_order.add(self._ending_in_order)

    def _ending_in_order(self, is_certain: bool) -> None:
        """Without this span, a last step that failed would be taken for the program's end."""
        steps, tracer = self._services.steps, self._services.tracer
        courier = self._services.output.courier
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
                facts = steps.identity.attributes | self._before_instrument(started)
                span = self._services.tracer.start(
                    schema.STARTUP, None, start, facts, important=True
                )
                span.end(step.start_time)

    def _before_instrument(self, started: int) -> dict[str, float]:
        """The courier divides the rest of the start-up by its stack samples."""
        whole = max(0, self._installed_at - started)
        imports = whole if self._has_only_imported else min(whole, self._importing_torch)
        parts = {"imports": imports, "before_instrument": whole - imports}
        return {schema.STARTUP_IN[name]: time / 1e9 for name, time in parts.items()}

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
