"""Replays a TORCH_TRACE log through the mapper that live compiles go through."""

import collections
import re

from torch_otel_exporters.records import SpanRecord

from ... import schema
from ...adapters.compile.compile_span import LOGGED_REASONS, Fields, valid_id
from ...adapters.compile.phases import CompileMapper, PhaseStack, starts_compile
from ...core.tracing.sinks import ListSink
from ...core.tracing.tracer import Tracer
from . import log_reader
from .log_reader import Log, Record

_BREAK_PLACE = re.compile(r"Graph break in user code at (.+):(\d+)")
# A log does not say which thread an event ran on, but these run on Inductor's pool.
_POOLED = ("compile_file",)


class _Replay:
    """Plays a log's records as the hooks of a live job would report them."""

    def __init__(self, log: Log, max_spans: int, capture_values: bool, capture_text: bool) -> None:
        self.sink = ListSink()
        tracer = Tracer(self.sink, max_spans, capture_values, capture_text=capture_text)
        self._mapper = CompileMapper(tracer, lambda *_: None)
        self._log, self._stack = log, PhaseStack()
        self._pool: collections.deque[PhaseStack] = collections.deque()
        self._latest = 0
        # By compile id. Torch 2.6 logs a recompile's reasons before the compile's first event.
        self._reasons: dict[str | None, list[str]] = {}

    def play(self, record: Record) -> None:
        compile, logged_at = self._stack.compile, record.clock + self._log.clock_offset
        if record.kind == log_reader.EVENT:
            self._event(*record.content)
        elif record.kind == log_reader.METRICS:
            fields = {**record.content, "compile_id": record.compile_id}
            if fields["is_forward"] and record.compile_id in self._reasons:
                fields[LOGGED_REASONS] = self._reasons.pop(record.compile_id)
            if not self._mapper.add_metrics(self._stack, fields):
                self._mapper.from_metrics(fields, logged_at)
        elif record.kind == log_reader.REASONS:
            self._reasons[record.compile_id] = record.content
        elif compile and record.kind == log_reader.GRAPH_BREAK:
            place = _BREAK_PLACE.search(record.content)
            file, line = (place[1], int(place[2])) if place else (None, None)
            compile.add_graph_break(record.content, file, line, max(logged_at, self._latest))

    def _event(self, phase: str, name: str, time: int, fields: Fields) -> None:
        stack, mapper = self._stack, self._mapper
        self._latest = max(self._latest, time)
        pooled = name in _POOLED and not valid_id(fields.get("compile_id"))
        if phase == "B" and pooled and stack.phases:
            self._pool.append(stack.fork())
            mapper.start_phase(self._pool[-1], name, time)
        elif phase == "E" and pooled and self._pool:
            mapper.end_phase(self._pool.popleft(), name, time)
        elif phase == "B" and starts_compile(stack, name):
            mapper.start_compile(stack, name, time, fields)
        elif phase == "B":
            mapper.start_phase(stack, name, time)
        elif phase == "E":
            mapper.end_phase(stack, name, time)
        elif phase == "i":
            mapper.instant(stack, name, time, fields)

    def finish(self) -> None:
        for stack in (*self._pool, self._stack):
            own = [phase for phase in stack.phases if phase.name]
            if own and stack.compile and stack.compile.id in self._reasons:
                stack.compile.add_reasons(self._reasons[stack.compile.id], self._latest)
            for phase in own:
                if phase.span:
                    phase.span.set_attribute(schema.UNFINISHED, True)
            if own:
                self._mapper.end_phase(stack, own[0].name, self._latest)
            self._mapper.settle(stack)


def log_to_spans(
    log: Log, max_spans: int, capture_values: bool = True, capture_text: bool = False
) -> list[SpanRecord]:
    replay = _Replay(log, max_spans, capture_values, capture_text=capture_text)
    for record in log.records:
        replay.play(record)
    replay.finish()
    return replay.sink.records
