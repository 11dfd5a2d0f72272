"""Where spans go: to the courier or into a list here, or through an SDK provider in sdk_sinks.py."""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context

from torch_otel_exporters.records import SpanRecord

if TYPE_CHECKING:
    from torch_otel_exporters.client import CourierClient

    from .span import Span


class Sink:
    """Takes spans from the tracer. This one discards them; the others override what they need."""

    def start(self, span: Span, context: Context) -> trace.Span | None:
        """May return the same span in the SDK, whose ids and sampling decision it then takes over."""
        return None

    def announce(self, record: SpanRecord, important: bool) -> None:
        """A span that is still open."""

    def end(self, span: Span, record: SpanRecord) -> None:
        if span.sampled:
            self.emit([record], span.important or span.error is not None, None)

    def keep_unsampled(self, record: SpanRecord) -> None:
        """A compile or another important span that an app's sampler has dropped."""

    def emit(self, records: Sequence[SpanRecord], important: bool, context: Context | None) -> None:
        """Spans that are over, parents first. Important ones are the last to be dropped."""

    def gather(self, is_on: bool) -> None:
        """See `Tracer.gather`."""


class CourierSink(Sink):
    """Appends to the courier's journal, which is all that a job does by default."""

    def __init__(self, courier: CourierClient) -> None:
        self._courier = courier
        self._gathering_thread, self._gathered = 0, list[SpanRecord]()

    def gather(self, is_on: bool) -> None:
        self._gathering_thread = get_ident() if is_on else 0
        if self._gathered:
            records, self._gathered = self._gathered, []
            self._courier.end_spans(records)

    def announce(self, record: SpanRecord, important: bool) -> None:
        self._courier.open_span(record, important)

    def keep_unsampled(self, record: SpanRecord) -> None:
        self._courier.keep_unsampled(record)

    def emit(self, records: Sequence[SpanRecord], important: bool, context: Context | None) -> None:
        if self._gathering_thread == get_ident() and not important:
            self._gathered += records
        else:
            self._courier.end_spans(records, important)


class ProcessorSink(CourierSink):
    """For a provider with a `CourierSpanProcessor`, which hands our spans back once they have ended.

    So they have whatever the app's other processors added to them.
    """

    def __init__(self, courier: CourierClient) -> None:
        super().__init__(courier)
        self._important: set[int] = set()

    def end(self, span: Span, record: SpanRecord) -> None:
        if span.sampled and span.important:
            self._important.add(record.span_id)

    def emit(self, records: Sequence[SpanRecord], important: bool, context: Context | None) -> None:
        pass

    def take(self, record: SpanRecord) -> None:
        is_important = record.span_id in self._important or record.error is not None
        self._important.discard(record.span_id)
        super().emit([record], is_important, None)


class ListSink(Sink):
    """Collects the spans of an imported file."""

    def __init__(self) -> None:
        self.records: list[SpanRecord] = []

    def emit(self, records: Sequence[SpanRecord], important: bool, context: Context | None) -> None:
        self.records += records
