"""Turns the recorder's calls and ranges into spans, nested as they ran."""
# ruff: noqa: RUF005 - adding tuples is quicker than unpacking them

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry import trace

from torch_otel_exporters.records import SPAN_DEFAULTS, Attributes, Link, SpanRecord
from torch_otel_exporters.values import clean_text

from ... import schema
from ..._torch import autograd_threads
from ..._torch.recorder import EAGER, Call, Range, StepEvents
from ...core.steps.step import Step
from ...core.tracing.context import SPAN_KEY
from ...core.tracing.folds import MAX_FOLDS, Folds
from ...core.tracing.span import Anchor
from ...core.tracing.tracer import Tracer
from .ranges import range_attributes

SPANS_PER_CALL = 4  # a root, the lookup, the region, and pre-graph bytecode
# A SpanRecord from all its fields. The constructor would add a Python frame for each span.
_span = functools.partial(tuple.__new__, SpanRecord)
_SAMPLED = trace.TraceFlags.SAMPLED
_NONE: Attributes = {}


class Labels(NamedTuple):
    """Everything about a slot's spans that is the same for each call."""

    function: str
    suffix: str
    lookup_name: str
    region_name: str
    region: Attributes
    hit: Attributes
    eager: Attributes


# Start, negative end (so that the outer of two sorts first), parent, and the event.
# This module makes and unpacks hundreds in a step's pause, which rules out a named tuple.
_Item = tuple[int, int, trace.Span | None, Call | Range]


def emit_calls(tracer: Tracer, labels: Callable[[int], Labels], calls: list[Call]) -> None:
    """Calls outside steps. One with no span around it gets a small trace of its own."""
    tracer.emit(_Tree(tracer, labels, None).nest([_call_item(call, None) for call in calls]))


def emit_step(
    tracer: Tracer, labels: Callable[[int], Labels], step: Step, events: StepEvents
) -> None:
    items = [_call_item(call, step) for call in events.calls]
    for index, (start, negative_end, parent, call) in enumerate(items if step.spans else ()):
        if parent is step and autograd_threads.includes(call.thread):
            around = _span_around(step, call.thread, start, -negative_end)
            items[index] = start, negative_end, around, call
    for entry in events.ranges:
        around = _span_around(step, entry.thread, entry.start, entry.end)
        items.append((entry.start, -entry.end, around, entry))
    folds = Folds("others")
    records = _Tree(tracer, labels, folds).nest(items)
    for fold in events.folds:
        name = fold.subject
        if isinstance(name, int):
            name = labels(name).lookup_name if fold.eager else labels(name).region_name
        folds.add(name, fold.start, fold.end, fold.time, fold.number)
    tracer.emit(records + folds.spans_under(step), context=step.outer_context)


def _span_around(step: Step, thread: int, start: int, end: int) -> trace.Span:
    """The innermost `span()` of this thread, or, for backward, of the thread that called it."""
    for span in reversed(step.spans):
        is_inside = span.start_time <= start and end <= span.end_time
        if is_inside and (span.thread == thread or autograd_threads.includes(thread)):
            return span
    return step


def _call_item(call: Call, step: Step | None) -> _Item:
    parent = call.context.get(SPAN_KEY) if call.context else None
    # A span that was open before its step began lies around the step, not in it.
    if step and (parent is None or (getattr(parent, "start_time", 0) or 0) < step.start_time):
        parent = parent if parent is step.parent and step.is_request else step
    return call.lookup_start or call.start, -(call.end or call.lookup_end), parent, call


class _Tree:
    """Builds the records. In a full trace, a step's events are folded and others start a new one."""

    def __init__(
        self, tracer: Tracer, labels: Callable[[int], Labels], folds: Folds | None
    ) -> None:
        self._tracer, self._labels, self._folds = tracer, labels, folds
        self._records: list[SpanRecord] = []

    def nest(self, items: list[_Item]) -> list[SpanRecord]:
        """Each item goes under the one around it on its thread, or else under its span."""
        records, folds = self._records, self._folds
        anchors: dict[int, Anchor | None] = {}
        stacks: dict[int, list[tuple[int, trace.Span | None, Anchor, int]]] = {}
        items.sort(key=operator.itemgetter(0, 1))
        for start, negative_end, parent, event in items:
            end, stack = -negative_end, stacks.setdefault(event.thread, [])
            while stack and stack[-1][0] < end:
                stack.pop()
            anchor: Anchor | None
            if stack and stack[-1][1] is parent:
                _, _, anchor, parent_id = stack[-1]
            else:
                if id(parent) not in anchors:
                    anchors[id(parent)] = self._tracer.anchor(parent)
                anchor = anchors[id(parent)]
                if anchor and not anchor.flags & _SAMPLED:
                    continue
                parent_id = anchor.span_id if anchor else 0
            if anchor and anchor.quota.left < MAX_FOLDS + SPANS_PER_CALL and folds is not None:
                folds.add(self._name(event), start, end)
                continue
            before = len(records)
            if anchor is None or anchor.quota.left < SPANS_PER_CALL:
                full = anchor and Link(anchor.trace_id, parent_id)
                anchor, parent_id = self._add_root(event, start, end, full)
            if isinstance(event, Call):
                span_id = self._add_call(event, anchor.trace_id, parent_id)
            else:
                span_id = self._add_range(event, anchor.trace_id, parent_id)
            anchor.quota.spend(len(records) - before)
            stack.append((end, parent, anchor, span_id))
        if remote := {a.span_id for a in anchors.values() if a and a.is_remote}:
            records = [r._replace(has_remote_parent=r.parent_id in remote) for r in records]
        states = {a.trace_id: a.trace_state.to_header() for a in anchors.values() if a}
        if any(states.values()):
            return [
                record._replace(trace_state=states.get(record.trace_id, "")) for record in records
            ]
        return records

    def _name(self, event: Call | Range, kind: str = schema.REGION) -> str:
        return kind + self._labels(event.slot).suffix if isinstance(event, Call) else event.name

    def _add_root(
        self, event: Call | Range, start: int, end: int, full: Link | None
    ) -> tuple[Anchor, int]:
        tracer = self._tracer
        anchor, span_id = tracer.new_trace(), tracer.new_span_id()
        links = (*tracer.root_links, full) if full else tracer.root_links
        name, attributes = self._name(event, schema.CALL), {schema.THREAD: event.thread}
        ids = (anchor.trace_id, span_id, 0)
        self._records.append(SpanRecord(*ids, name, start, end, attributes, (), links))
        return anchor, span_id

    def _add_call(self, call: Call, trace_id: int, parent_id: int) -> int:
        """Returns the id of the span that nested events go under."""
        slot, result, lookup_start, lookup_end, start, end, pregraph_start, pregraph_end, _, _ = (
            call
        )
        labels, add = self._labels(slot), self._records.append
        region_id = self._tracer.random_bits(64) | 3  # the other two ids are just below it
        if result:
            attributes = labels.eager if result == EAGER else labels.hit
            ids = (trace_id, region_id - 1, parent_id)
            add(
                _span(
                    ids + (labels.lookup_name, lookup_start, lookup_end, attributes) + SPAN_DEFAULTS
                )
            )
        if start:
            ids = (trace_id, region_id, parent_id)
            add(_span(ids + (labels.region_name, start, end, labels.region) + SPAN_DEFAULTS))
        if pregraph_end:
            ids = (trace_id, region_id - 2, region_id)
            add(_span(ids + (schema.PREGRAPH, pregraph_start, pregraph_end, _NONE) + SPAN_DEFAULTS))
        return region_id if start else parent_id

    def _add_range(self, entry: Range, trace_id: int, parent_id: int) -> int:
        attributes = {**range_attributes(entry.name), schema.THREAD: entry.thread}
        # An optimizer's own range ends with the automatic step that it marks.
        if entry.cut and attributes[schema.RANGE_KIND] != "optimizer":
            attributes[schema.RANGE_CUT] = True
        span_id, name = self._tracer.new_span_id(), clean_text(entry.name)
        record = SpanRecord(trace_id, span_id, parent_id, name, entry.start, entry.end, attributes)
        self._records.append(record)
        return span_id
