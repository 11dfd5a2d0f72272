"""Live compiles: joins torch's hooks to the compile mapper, the recorder and the metrics."""

import collections
import heapq
import threading
import time
from collections.abc import Callable
from typing import Any

from opentelemetry import trace

from ... import schema
from ..._torch import compile_hooks, compile_settings, frames, skips, triton_hooks
from ..._torch.assumptions import Assumptions
from ..._torch.compile_hooks import CompileHooks
from ..._torch.frames import FrameInfo
from ..._torch.guard_tree import Census, Diagnosis, LeafFailure
from ..._torch.node_origins import origins
from ..._torch.traced_graph import TracedGraph
from ...compilation import Compilation
from ...core.recorder_manager import Region
from ...core.services import Adapter, CompileEnded, Services
from ...core.tracing import clock
from . import cuda_graphs, remedies, repetition
from .cause import Cause
from .compile_span import CompileSpan, Failure, Fields
from .explanation import MAX_CAUSES
from .phases import RUN_TIME_KINDS, CompileMapper, PhaseStack, root_kind, starts_compile
from .root_causes import Comparison
from .skipped_calls import SkippedCalls
from .triton_kernels import TritonKernels
from .unused_requests import UnusedRequests
from .waits import CompileWaits
from .warm_up_gauges import WarmUpGauges

_REMEMBERED_FRAMES = 1024
# A compile counts as slow from here, since its backward graph may later take twice as long.
_SLOW_COMPILE_NS = 10**9


_exported_until_us = 0  # compiles before this were reported by an earlier session


def _frame_number(compile: CompileSpan) -> str:
    return (compile.id or "").rpartition("/")[0]


class Compiles(Adapter):
    """Listens to `_torch.compile_hooks`, and feeds the mapper that makes each compile's spans.

    It adds what only a live job knows: the step and span around a compile, the lookup that missed,
    and the slot under which the recorder will count the new entry's calls.
    """

    def install(self, services: Services) -> None:
        self._services, self._tracer, self._meters = services, services.tracer, services.meters
        self._mapper = CompileMapper(services.tracer, self._finished)
        self._records = collections.deque[Compilation](maxlen=services.options.max_compilations)
        # These are kept apart, or the hundreds of kernels that a first step tunes would push the
        # compiles out.
        self._run_time_records = self._records.copy()
        self._assumed: dict[int, Assumptions] = {}
        self._local = threading.local()
        self._skipped, self._waits = SkippedCalls(services), CompileWaits(services)
        self._gauges = WarmUpGauges(services)
        self._last_causes: dict[str, list[Cause]] = {}
        self._limit_set = 0, 0  # the thread that last set the recompile limit, and to what
        self._hooks: CompileHooks | None = None
        self._unused: UnusedRequests | None = None
        self._has_checked_cache = False
        self._kernels = TritonKernels(services.tracer.capture_values)
        self._cancels = triton_hooks.watch(services.patches, self._kernel_began, self._kernel_ended)
        services.dynamo_imported.add(self._hook_dynamo)

    def uninstall(self) -> None:
        global _exported_until_us
        for cancel in self._cancels:
            cancel()
        if self._hooks:
            self._hooks.cancel()
            _exported_until_us = time.time_ns() // 1000

    def tick(self, is_once_a_second: bool) -> None:
        self._skipped.publish(is_flush=False)
        if self._unused:
            self._unused.tick()

    def flush(self, deadline: float) -> None:
        self._skipped.publish(is_flush=True)

    def after_fork(self) -> None:
        self._skipped.after_fork()
        if self._unused:
            self._unused.after_fork()

    def _hook_dynamo(self) -> None:
        earlier = []
        with self._services.patches.feature("earlier compiles"):
            earlier = compile_hooks.earlier_metrics()
        self._hooks = CompileHooks(self, self._services.patches)
        self._unused = UnusedRequests(self._services)
        for fields in earlier:
            if (fields.get("start_time_us") or 0) > _exported_until_us:
                self._mapper.from_metrics(fields)
            elif fields.get("co_name"):  # its calls still need a name
                name = frames.split_resume_name(fields["co_name"])[0]
                self._services.recorders.register(Region(str(fields["compile_id"]), name))

    def records(self) -> list[Compilation]:
        late = list(self._run_time_records)
        return list(heapq.merge(list(self._records), late, key=lambda r: r.start_time_ns))

    def forget(self) -> None:
        self._records.clear()
        self._run_time_records.clear()

    def mark_warm(self) -> None:
        self._mapper.mark_warm(clock.now())
        self._gauges.mark_warm()

    @property
    def _stack(self) -> PhaseStack:
        if not hasattr(self._local, "stack"):
            self._local.stack = PhaseStack()
        stack: PhaseStack = self._local.stack
        return stack

    def _without_clock_jump(self, wall_time: int) -> int:
        """Torch reads the wall clock, which may have been set since the compile began."""
        compile = self._stack.compile
        return wall_time - clock.jump_since(compile.span.clock_offset if compile else clock.offset)

    def phase_started(self, name: str, time: int, fields: Fields, frame: FrameInfo | None) -> None:
        stack, time = self._stack, self._without_clock_jump(time)
        self._services.steps.range_repeated.notify(name)
        if starts_compile(stack, name):
            self._start_compile(stack, name, time, fields, frame)
        else:
            self._mapper.start_phase(stack, name, time)

    def _start_compile(
        self, stack: PhaseStack, name: str, time: int, fields: Fields, frame: FrameInfo | None
    ) -> None:
        services = self._services
        steps, recorder = services.steps, services.recorders.recorder
        miss = recorder.claim_miss() if frame and recorder else None
        if frame:
            services.compile_starting.notify()
            services.recorders.wait()
        step = steps.paying()
        parent = stack.span or steps.parent() or step
        attributes = {**steps.identity.attributes, schema.THREAD: threading.get_native_id()}
        if not stack.phases and root_kind(name):
            self._local.pause = services.pauses.begin("compile")
        if step:
            step.make_important()
            step.keep_whole()
            attributes.update({schema.STEP_NUMBER: step.number, schema.STEP_EPOCH: step.epoch})
        anchor = self._tracer.anchor(parent)
        timed = miss is not None and miss[1] > 0
        miss = miss and (miss[0] + clock.offset, miss[1] + clock.offset)
        # A compile with no parent begins with its lookup, which has nowhere else to go.
        alone = anchor is None or not anchor.sampled or not steps.identity.share.reports_detail
        start = miss[0] if miss and timed and alone else time
        export = "export" if frame and frame.exports else None
        compile = self._mapper.start_compile(
            stack, name, start, fields, parent, frame, attributes, export
        )
        compile.earlier_causes = self._last_causes.get(_frame_number(compile), ())
        thread, limit = self._limit_set
        compile.limit_elsewhere = 0 if thread == threading.get_ident() else limit
        if frame and frame.circumstances and frame.circumstances.profiler:
            compile.span.set_attribute(schema.FIX, remedies.UNDER_A_PROFILER)
        frame = compile.frame
        if frame and frame.callback:
            self._frame_taken(frame, compile)
        if miss and frame:
            function = self._meters.function_label(compile.span.attributes[schema.FUNCTION])
            self._meters.add(schema.LOOKUPS, 1, "miss", function)
            if timed:
                self._add_miss(frame, miss, parent if compile.span.parent_id else compile.span)
        services.compile_began.notify(compile.span, "reported" if timed else miss and "miss")

    def _frame_taken(self, frame: FrameInfo, compile: CompileSpan) -> None:
        if self._unused:
            self._unused.frame_taken(frame.callback)
        if not self._has_checked_cache:
            self._has_checked_cache = True
            compile.span.set_attribute(
                schema.TEMPORARY_CACHE, compile_settings.empty_temporary_cache()
            )

    def _kernel_began(self, kernel: triton_hooks.Kernel) -> CompileSpan | None:
        """What Inductor has Triton do, and what an autotuner compiles, is in a compile already."""
        stack = self._stack
        if stack.phases or compile_hooks.is_in_inductor():
            return None
        self._start_compile(stack, "triton", clock.now(), {}, None)
        if compile := stack.compile:
            compile.set_frame(FrameInfo(kernel.name, kernel.file, kernel.line))
            compile.span.set_attributes(self._kernels.attributes(kernel))
        return compile

    def _kernel_ended(self, compile: CompileSpan, error: BaseException | None) -> None:
        failure = None if error is None else Failure(type(error).__name__, str(error), False)
        self._mapper.end_phase(self._stack, "triton", compile.span.now(), failure)

    def _add_miss(
        self, frame: FrameInfo, times: tuple[int, int], parent: trace.Span | None
    ) -> None:
        attributes = {schema.LOOKUP_RESULT: "miss", schema.FUNCTION: frame.function}
        name = f"{schema.LOOKUP} {frame.function}"
        self._tracer.start(name, parent, times[0], attributes, important=True).end(times[1])

    def phase_ended(self, name: str, time: int, error: BaseException | None) -> None:
        stack = self._stack
        failure = None
        if error is not None and stack.phases:
            gives_up = compile_hooks.gives_up(error)
            is_root = stack.phases[-1].is_root
            failure = Failure(type(error).__name__, str(error) if is_root else "", gives_up)
        self._mapper.end_phase(stack, name, self._without_clock_jump(time), failure)

    def instant(self, name: str, time: int, fields: Fields) -> None:
        self._mapper.instant(self._stack, name, self._without_clock_jump(time), fields)

    def metrics(self, fields: Fields) -> None:
        if not self._mapper.add_metrics(self._stack, fields) and fields.get("compile_id"):
            self._mapper.from_metrics(fields)  # a compile that began before instrument()

    def graph_break(self, message: str, file: str | None, line: int | None) -> None:
        if compile := self._stack.compile:
            compile.add_graph_break(message, file, line, compile.span.now())

    def guards_failed(
        self, start: int, reasons: list[str], failures: dict[str, list[LeafFailure]], run: Diagnosis
    ) -> None:
        stack = self._stack
        if stack.compile:
            start, frame = self._without_clock_jump(start), stack.compile.frame
            comparison = Comparison(frame, self._mapper.frames, run) if frame else None
            stack.compile.add_reasons(reasons or [""], start, failures, comparison)
            stack.compile.span.announce()  # an interrupted compile keeps its cause
            attributes = {schema.GUARDS_PHASE: "diagnosis", schema.GUARDS_COUNT: run.checks}
            self._mapper.add_span(stack, schema.GUARDS, start, stack.compile.span.now(), attributes)

    def guards_timed(self, start: int, cold: float, hot: float | None, census: Census) -> None:
        stack = self._stack
        if stack.compile:
            start = self._without_clock_jump(start)
            facts = {
                **stack.compile.describe_guards(*census),
                schema.GUARDS_COLD: cold,
                schema.GUARDS_HOT: hot,
            }
            stack.compile.span.set_attributes(facts)
            attributes = {
                **facts,
                schema.GUARDS_PHASE: "timing",
                schema.COMPILE_ID: stack.compile.id,
            }
            self._mapper.add_span(stack, schema.GUARDS, start, stack.compile.span.now(), attributes)

    def guards_built(self, found: Assumptions, graph: TracedGraph) -> None:
        if compile := self._stack.compile:
            self._assumed[id(compile)] = found
            if compile.frame:
                compile.frame = compile.frame._replace(
                    written=graph.written, free_sizes=graph.free_sizes
                )
            if self._unused:
                self._unused.code_traced(graph.codes)
            is_slow = compile.span.now() - compile.span.start_time > _SLOW_COMPILE_NS
            if is_slow and not compile.explanation:
                compile.span.set_attributes(repetition.attributes(origins(graph.nodes())))
            if compile.explanation and compile.frame:
                compile.explanation.add_usage(graph)
                compile.show_explanation()
                if len(self._last_causes) >= _REMEMBERED_FRAMES:
                    self._last_causes.clear()
                self._last_causes[_frame_number(compile)] = compile.explanation.causes[:MAX_CAUSES]

    def frame_skipped(self, frame: FrameInfo, reason: str) -> None:
        stack, now = self._stack, clock.now()
        parent = self._services.steps.parent()
        compile = self._mapper.start_compile(stack, "dynamo", now, {}, parent, frame)
        compile.skip_for_good(reason)
        self._frame_taken(frame, compile)
        self._mapper.end_phase(stack, "dynamo", now)

    def cuda_graph_skipped(self, message: str) -> None:
        """Torch decides this in a compile, or else in a later call."""
        stack, now, name = self._stack, clock.now(), "cudagraphify.skip"
        is_alone = stack.compile is None
        if is_alone:
            self._start_compile(stack, name, now, {}, None)
        if stack.compile:
            stack.compile.span.set_attributes(cuda_graphs.skip_attributes(message))
        if is_alone:
            self._mapper.end_phase(stack, name, now)

    def lock_taken(self, asked_at: int) -> None:
        self._waits.lock_taken(asked_at)

    def follows_another_thread(self) -> bool:
        return self._waits.follows_another_thread()

    def limit_was_set(self, limit: int) -> None:
        self._limit_set = threading.get_ident(), limit

    def graph_loaded(self, key: str) -> None:
        compile = self._stack.compile
        if compile and key not in compile.graph_keys:
            compile.graph_keys.append(key)

    def carry(self, task: Callable[..., Any]) -> Callable[..., Any]:
        """Let a task on one of Inductor's pool threads continue the compile that submitted it."""
        stack = self._stack.fork()

        def carried(*args: Any, **kwargs: Any) -> Any:
            own, self._local.stack = self._stack, stack
            try:
                return task(*args, **kwargs)
            finally:
                self._local.stack = own

        return carried if stack.phases else task

    def _count_if_skipped(self, compile: CompileSpan, record: Compilation) -> None:
        frame = compile.frame
        if frame and frame.is_outermost and frame.callback and record.kind == "forward":
            gave_up = record.outcome == "skipped" and (compile.skipped_for or record.graph_breaks)
            if gave_up or compile.span.attributes.get(schema.SUPPRESSED):
                needs_tensors = compile.skipped_for == skips.NO_TENSORS
                self._skipped.add(frame.function, frame.callback, needs_tensors)
            else:
                self._skipped.forget(frame.callback)

    def _finished(self, compile: CompileSpan, record: Compilation) -> None:
        cause = record.cause or "none"
        if record.kind in RUN_TIME_KINDS:
            cause = record.kind  # the alert on compiles after warm-up looks for a cause
            self._run_time_records.append(record)
        else:
            self._records.append(record)
            self._waits.compile_finished(record.function, compile.span.get_span_context())
        self._count_if_skipped(compile, record)
        labels = (record.kind, record.outcome, cause, record.after_warmup)
        self._meters.add(schema.COMPILES, 1, *labels)
        self._meters.add(schema.COMPILE_TIME, record.seconds, *labels)
        self._gauges.compiled(record.function, compile.span.attributes.get(schema.HEADROOM))
        if compile.new_breaks:
            self._meters.add(schema.GRAPH_BREAKS, compile.new_breaks)
        for lookup in record.caches:
            self._meters.add(schema.CACHE_LOOKUPS, 1, lookup.cache, lookup.result)
        assumed = self._assumed.pop(id(compile), None)
        callback = compile.frame.callback if compile.frame and record.kind == "forward" else None
        if not self._stack.phases and schema.BACKDATED not in compile.span.attributes:
            end = record.start_time_ns + int(record.seconds * 1e9)
            self._waits.tell_other_steps(record.start_time_ns, end, compile.span.get_span_context())
            if pause := vars(self._local).pop("pause", None):
                self._services.pauses.end(pause, int(record.seconds * 1e9))
            if recorder := self._services.recorders.recorder:
                recorder.resume(int(record.seconds * 1e9), callback)
        has_entry = record.kind == "forward" and record.outcome == "compiled"
        if record.id and (has_entry or (record.outcome == "limit_reached" and callback)):
            ends_step = bool(assumed and assumed.inlines_optimizer_step)
            region = Region(record.id, record.function, compile.graph_keys, ends_step)
            slot = self._services.recorders.register(region)
            if not has_entry and (recorder := self._services.recorders.recorder):
                recorder.name_eager_calls(slot, callback)
        ended = CompileEnded(record, self._stack.span, assumed if has_entry else None)
        self._services.compile_ended.notify(ended)
