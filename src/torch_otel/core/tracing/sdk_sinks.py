"""Sinks that put an OpenTelemetry sampler or provider in front of another sink."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, StatusCode, TraceFlags, TraceState

from torch_otel_exporters.records import Link, SpanRecord

from ... import safety
from .context import SPAN_KEY
from .sinks import Sink
from .span import Span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler

wanted_ids = threading.local()  # the record that is being started, for our own id generator


def _context(trace_id: int, span_id: int, trace_state: str, sampled: bool = True) -> SpanContext:
    state = TraceState.from_header([trace_state]) if trace_state else None
    return SpanContext(trace_id, span_id, False, TraceFlags(sampled), state)


def _unsampled(record: SpanRecord) -> trace.Span:
    """Stands in where the SDK raised, as it does when the app's sampler or processor does."""
    return NonRecordingSpan(_context(record.trace_id, record.span_id, record.trace_state, False))


class _Filter(Sink):
    """Passes on to the next sink whatever has been sampled."""

    def __init__(self, next_sink: Sink) -> None:
        self._next = next_sink

    def announce(self, record: SpanRecord, important: bool) -> None:
        self._next.announce(record, important)

    def gather(self, is_on: bool) -> None:
        self._next.gather(is_on)

    def end(self, span: Span, record: SpanRecord) -> None:
        self._next.end(span, record)


class SamplerSink(_Filter):
    """Applies OTEL_TRACES_SAMPLER where there is no provider. Important spans pass regardless."""

    def __init__(self, sampler: Sampler, passes_important: bool, next_sink: Sink) -> None:
        super().__init__(next_sink)
        self._sampler, self._passes_important = sampler, passes_important

    def start(self, span: Span, context: Context) -> trace.Span | None:
        result = safety.shielded(self._sampler.should_sample)(context, span.trace_id, span.name)
        if result is None:
            return _unsampled(span.record(0))
        sampled = result.decision.is_sampled() or (span.important and self._passes_important)  # type: ignore[no-untyped-call]
        flags = TraceFlags(span.anchor.flags & ~TraceFlags.SAMPLED | sampled)
        state = result.trace_state or span.anchor.trace_state
        return NonRecordingSpan(SpanContext(span.trace_id, span.span_id, False, flags, state))

    def emit(self, records: Sequence[SpanRecord], important: bool, context: Context | None) -> None:
        unwanted = {r.trace_id for r in records if not r.parent_id and not self._wants_root(r)}
        self._next.emit([r for r in records if r.trace_id not in unwanted], important, context)

    def _wants_root(self, root: SpanRecord) -> bool:
        result = self._sampler.should_sample(Context(), root.trace_id, root.name)
        return bool(result.decision.is_sampled())  # type: ignore[no-untyped-call]


class ProviderSink(_Filter):
    """Makes each span in an SDK provider too, which chooses its ids and whether it is sampled."""

    def __init__(self, tracer: trace.Tracer, next_sink: Sink) -> None:
        super().__init__(next_sink)
        self._tracer = tracer

    def start(self, span: Span, context: Context) -> trace.Span | None:
        parent = context.get(SPAN_KEY)
        if sdk_span := getattr(parent, "sdk_span", None):
            context = Context({**context, SPAN_KEY: sdk_span})
        record = span.record(0)
        return self._start_sdk_span(record, context) or _unsampled(record)

    def end(self, span: Span, record: SpanRecord) -> None:
        self._next.end(span, record)
        if span.important and not (span.sampled or span.parent_id):
            self._next.keep_unsampled(record)
        if (sdk_span := span.sdk_span) and sdk_span.is_recording():
            sdk_span.update_name(record.name)
            sdk_span.set_attributes(record.attributes)
            for link in _sdk_links(record.links[span.links_at_start :]):
                sdk_span.add_link(link.context, link.attributes)
            _end_sdk_span(sdk_span, record)

    def emit(self, records: Sequence[SpanRecord], important: bool, context: Context | None) -> None:
        made: dict[int, trace.Span] = {}
        sampled = []
        for record in records:
            parent = made.get(record.parent_id)
            if parent is None and record.parent_id:
                ids = record.trace_id, record.parent_id
                parent = NonRecordingSpan(_context(*ids, record.trace_state))
            if record.links:
                links = [
                    Link.to(made[link.span_id].get_span_context()) if link.span_id in made else link
                    for link in record.links
                ]
                record = record._replace(links=links)
            sdk_span = self._start_sdk_span(record, Context({**(context or {}), SPAN_KEY: parent}))
            sdk_span = made[record.span_id] = sdk_span or _unsampled(record)
            _end_sdk_span(sdk_span, record)
            chosen = sdk_span.get_span_context()
            if chosen.trace_flags.sampled:
                parent_id = parent.get_span_context().span_id if parent else 0
                sampled.append(SpanRecord(chosen.trace_id, chosen.span_id, parent_id, *record[3:]))
        self._next.emit(sampled, important, context)

    @safety.shielded
    def _start_sdk_span(self, record: SpanRecord, context: Context) -> trace.Span:
        wanted_ids.record = record
        return self._tracer.start_span(
            record.name,
            context,
            attributes=record.attributes,
            links=_sdk_links(record.links),
            start_time=record.start,
        )


def _sdk_links(links: Sequence[Link]) -> list[trace.Link]:
    return [trace.Link(_context(k.trace_id, k.span_id, k.trace_state), k.attributes) for k in links]


@safety.shielded
def _end_sdk_span(sdk_span: trace.Span, record: SpanRecord) -> None:
    for event in record.events:
        sdk_span.add_event(event.name, event.attributes, event.time)
    if record.error is not None:
        sdk_span.set_status(StatusCode.ERROR, record.error)
    elif record.ok:
        sdk_span.set_status(StatusCode.OK)
    sdk_span.end(record.end)
