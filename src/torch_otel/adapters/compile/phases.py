"""Turns torch's timed phases into span trees. Live hooks and TORCH_TRACE logs both feed this."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry import trace

from ... import schema
from ..._torch.frames import FrameInfo
from ...compilation import Compilation
from ...core.tracing.folds import MAX_FOLDS
from ...core.tracing.span import Span
from ...core.tracing.tracer import Tracer
from . import cuda_graphs
from .compile_events import seconds
from .compile_span import CompileSpan, Failure, Fields, valid_id
from .names import FunctionNames

_ROOT_KINDS = {
    "dynamo": "forward",
    "entire_backward_compile": "backward",
    "compiled_autograd": "compiled_autograd",
    "fullgraph_capture": "export",
    "compile_fx_aot": "aot_inductor",
    "entire_frame_compile": "precompile",
    "backend_compile": "other",
    "create_aot_dispatcher_function": "other",
    "inductor_compile": "other",
    "CUDAGraphNode": "cuda_graph",
    "cudagraphify": "cuda_graph",
    "CachingAutotuner": "autotune",
    "triton": "triton",  # torch has no such phase; Triton's hooks begin it
}
RUN_TIME_KINDS = ("cuda_graph", "autotune", "triton")
_RECORDS_A_GRAPH = "CUDAGraphNode.record"
_WAITS_FOR_BUILDS = "PyCodeCache.load_by_key_path"
_ROOM_FOR_A_COMPILE = 150
_KNOWN_FRAMES = 4096


class OpenPhase(NamedTuple):
    """A phase that has begun on a thread, and the compile that it belongs to."""

    name: str
    start: int
    span: Span | None  # None for a phase that is folded
    compile: CompileSpan
    is_root: bool = False


@dataclass
class PhaseStack:
    """The phases that are open on one thread."""

    phases: list[OpenPhase] = field(default_factory=list)
    early_instants: list[tuple[str, int, Fields]] = field(default_factory=list)
    # A backward compile that has ended; torch records its metrics just afterwards.
    awaiting_metrics: list[tuple[CompileSpan, int, Failure | None]] = field(default_factory=list)

    @property
    def compile(self) -> CompileSpan | None:
        return self.phases[-1].compile if self.phases else None

    @property
    def span(self) -> Span | None:
        return next((phase.span for phase in reversed(self.phases) if phase.span), None)

    def fork(self) -> PhaseStack:
        """A stack for a pool thread, under the innermost phase that waits for what it submits."""
        waiting = [s for s in self.phases if s.is_root or (s.span and s.name == _WAITS_FOR_BUILDS)]
        return PhaseStack([phase._replace(name="") for phase in waiting[-1:]])


def root_kind(name: str) -> str | None:
    """None for a timed phase that is no compile."""
    return _ROOT_KINDS.get(name.partition(".")[0])


def starts_compile(stack: PhaseStack, name: str) -> bool:
    return not stack.phases or name == "dynamo"


class CompileMapper:
    """The first phase that opens on a thread, and each `dynamo` phase, becomes a `torch.compile`."""

    def __init__(
        self, tracer: Tracer, finished: Callable[[CompileSpan, Compilation], object]
    ) -> None:
        self.warm_from: int | None = None
        self._tracer, self._finished = tracer, finished
        self.frames: dict[str, FrameInfo] = {}  # a backward compile knows only its id
        self._names = FunctionNames()
        self._recordings = collections.Counter[tuple[str | None, bool]]()
        self._break_places: set[tuple[str | None, int | None]] = set()

    def mark_warm(self, now: int) -> None:
        self.warm_from = self.warm_from or now

    def start_compile(
        self,
        stack: PhaseStack,
        name: str,
        time: int,
        fields: Fields,
        parent: trace.Span | None = None,
        frame: FrameInfo | None = None,
        attributes: Fields | None = None,
        kind: str | None = None,
    ) -> CompileSpan:
        self.settle(stack)
        kind, compile_id = kind or root_kind(name), valid_id(fields.get("compile_id"))
        if kind in ("backward", *RUN_TIME_KINDS) and compile_id:
            frame = self.frames.get(compile_id)
            frame = frame and frame._replace(circumstances=None)
        known = {**(attributes or {}), schema.COMPILE_ID: compile_id, schema.KIND: kind}
        room = min(_ROOM_FOR_A_COMPILE, self._tracer.max_spans // 2)
        if kind in RUN_TIME_KINDS:
            known, room = self._run_time_facts(name, compile_id, fields) | known, 1
        span = self._tracer.start(
            schema.COMPILE if kind else name,
            stack.span or parent,
            time,
            known,
            important=kind is not None,
            reserve=room if kind else 1,
        )
        if kind == "forward" and compile_id == "0/0":  # the first since torch.compiler.reset()
            self._break_places = set()
            self._recordings.clear()
        compile = CompileSpan(span, kind, compile_id, self._break_places, self._names)
        if frame:
            compile.set_frame(frame)
            span.announce()
        stack.phases.append(OpenPhase(name, time, span, compile, is_root=True))
        while stack.early_instants and kind:
            event, _, details = stack.early_instants.pop(0)
            compile.add_instant(event, time, details)
        return compile

    def _run_time_facts(self, name: str, compile_id: str | None, fields: Fields) -> dict[str, Any]:
        if name != _RECORDS_A_GRAPH:
            return {schema.TUNED_KERNEL: fields.get("kernel_name")}
        graph = compile_id, bool(fields.get("is_backward"))
        self._recordings[graph] += 1
        return {schema.GRAPH_RECORDING: self._recordings[graph]}

    def start_phase(self, stack: PhaseStack, name: str, time: int) -> None:
        compile, parent = stack.phases[-1].compile, stack.span
        compile.phase_began(name)
        span = None
        if compile.span.anchor.quota.left > MAX_FOLDS + 4:
            span = self._tracer.start(name, parent, time, important=compile.span.important)
        stack.phases.append(OpenPhase(name, time, span, compile))

    def add_span(
        self, stack: PhaseStack, name: str, start: int, end: int, attributes: Fields
    ) -> None:
        """Something of ours that was measured inside the current phase."""
        self._tracer.start(name, stack.span, start, attributes, important=True).end(end)

    def end_phase(
        self, stack: PhaseStack, name: str, time: int, failure: Failure | None = None
    ) -> None:
        if all(phase.name != name for phase in stack.phases):
            return  # it began before instrument(), or before the log did
        while True:  # torch, too, drops phases that were left open inside this one
            phase = stack.phases.pop()
            self._end(stack, phase, time, failure)
            if phase.name == name:
                return

    def _end(self, stack: PhaseStack, phase: OpenPhase, time: int, failure: Failure | None) -> None:
        compile = phase.compile
        if phase.is_root:
            stack.awaiting_metrics.append((compile, time, failure))
            if compile.kind != "backward" or compile.metrics:
                self.settle(stack)
            return
        compile.phase_ended(phase.name, failure is not None, (time - phase.start) / 1e9)
        if phase.span:
            phase.span.end(time)
        else:
            compile.folds.add(phase.name, phase.start, time)

    def add_metrics(self, stack: PhaseStack, fields: Fields) -> bool:
        """Returns False if the metrics belong to no compile on this stack."""
        compile = stack.awaiting_metrics[0][0] if stack.awaiting_metrics else stack.compile
        if compile:
            compile.add_metrics(fields)
            self.settle(stack)
        return compile is not None

    def settle(self, stack: PhaseStack) -> None:
        while stack.awaiting_metrics:
            self._finish(*stack.awaiting_metrics.pop())

    def instant(self, stack: PhaseStack, name: str, time: int, fields: Fields) -> None:
        if stack.compile:
            stack.compile.add_instant(name, time, fields)
        else:  # the precompile cache is read just before its compile starts
            stack.early_instants.append((name, time, fields))
            del stack.early_instants[:-8]

    def _finish(self, compile: CompileSpan, end: int, failure: Failure | None) -> None:
        span = compile.span
        if compile.kind:
            warm = self.warm_from is not None and span.start_time >= self.warm_from
            record = compile.finish(end, failure, warm)
            if warm and schema.GRAPH_RECORDING in span.attributes:
                span.set_attribute(schema.GRAPH_FIX, cuda_graphs.RECORDED_AGAIN)
            if compile.id and compile.frame and compile.kind == "forward":
                self.frames[compile.id] = compile.frame._replace(callback=None)
                if len(self.frames) > _KNOWN_FRAMES:
                    del self.frames[next(iter(self.frames))]
            self._finished(compile, record)
        if span.sampled:
            self._tracer.emit(compile.folds.spans_under(span), span.important)
        span.end(end)

    def from_metrics(self, fields: Fields, logged_at: int = 0) -> None:
        """A compile of which only torch's summary is left: its span has totals, and no phases."""
        times = _times(fields, logged_at)
        if times is None or fields.get("is_runtime"):
            return
        kind = "backward" if fields.get("is_forward") is False else "forward"
        if not valid_id(fields.get("compile_id")):
            kind = "other"
        stack = PhaseStack()
        backdated: dict[str, Any] = {schema.BACKDATED: True}
        compile = self.start_compile(stack, "", times[0], fields, attributes=backdated, kind=kind)
        compile.add_metrics(fields)
        self.end_phase(stack, "", times[1])


def _times(fields: Fields, logged_at: int) -> tuple[int, int] | None:
    start, end = fields.get("start_time_us"), fields.get("end_time_us")
    if isinstance(start, int) and isinstance(end, int):
        return start * 1000, end * 1000
    duration = int((seconds(fields, "entire_frame_compile_time") or 0) * 1e9)
    if isinstance(fields.get("start_time"), (int, float)):
        start = round(fields["start_time"] * 1e6) * 1000
        return start, start + duration if duration else max(start, logged_at)
    return (logged_at - duration, logged_at) if logged_at else None
