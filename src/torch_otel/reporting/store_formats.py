"""Reads the JSON of Jaeger's and Tempo's query APIs, and of their pages' downloads, as OTLP."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from torch_otel_exporters.otlp import otlp_json

from .. import schema
from .otlp_wire import (
    Message,
    OtlpRequest,
    OtlpSpan,
    Resource,
    ResourceItems,
    ScopeItems,
    SpanEvent,
    Status,
)

# Jaeger stores a list as JSON text, and what came through its Zipkin port as text throughout.
_NOT_TEXT = {e.name for part in schema.SECTIONS.values() for e in part if e.kind != "string"}


class _Tag(Message):
    key: str
    value: Any = ""


class _Log(Message):
    fields: list[_Tag] | None = None


class _Reference(Message):
    ref_type: str = ""
    span_id: str = msgspec.field(default="", name="spanID")


class _JaegerSpan(Message):
    """Its times are in microseconds."""

    operation_name: str
    start_time: int
    duration: int = 0
    trace_id: str = msgspec.field(default="", name="traceID")
    span_id: str = msgspec.field(default="", name="spanID")
    process_id: str = msgspec.field(default="", name="processID")
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None


class _JaegerProcess(Message):
    service_name: str = ""
    tags: list[_Tag] | None = None


class _JaegerTrace(Message):
    spans: tuple[_JaegerSpan, ...] = ()
    processes: dict[str, _JaegerProcess] = msgspec.field(default_factory=dict)


class _Document(OtlpRequest):
    """An OTLP request, or one of the envelopes that stores put around traces."""

    batches: tuple[ResourceItems, ...] = ()  # Tempo's first API, and Grafana's download
    trace: OtlpRequest | None = None  # Tempo's second API
    result: OtlpRequest | None = None  # Jaeger's third API
    data: list[_JaegerTrace] | None = None  # the API behind Jaeger's page, and its download


_decode = msgspec.json.Decoder(_Document | list[_Document], strict=False).decode


def decode_requests(text: str | bytes) -> Iterator[OtlpRequest]:
    """From one document, or from an array of them."""
    found: _Document | list[_Document] = _decode(text)
    for document in found if isinstance(found, list) else [found]:
        yield from filter(None, (document, document.trace, document.result))
        if document.batches or document.data:
            converted = (group for trace in document.data or () for group in _groups(trace))
            yield OtlpRequest((*document.batches, *converted))


def _values(tags: list[_Tag] | None) -> dict[str, Any]:
    values = {tag.key: tag.value for tag in tags or () if tag.value is not None}
    for key in values.keys() & _NOT_TEXT:
        if isinstance(values[key], str):
            with contextlib.suppress(msgspec.DecodeError):
                values[key] = msgspec.json.decode(values[key])
    return values


def _raw(values: dict[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(otlp_json.dumps(otlp_json.pairs(values.items())))


def _span(span: _JaegerSpan) -> OtlpSpan:
    values, events = _values(span.tags), [_values(log.fields) for log in span.logs or ()]
    parents = (link.span_id for link in span.references or () if link.ref_type == "CHILD_OF")
    has_failed = values.get("error") not in (None, False, "false")
    return OtlpSpan(
        span.operation_name,
        span.trace_id.zfill(32),
        span.span_id,
        next(parents, ""),
        span.start_time * 1000,
        (span.start_time + span.duration) * 1000,
        _raw(values),
        tuple(SpanEvent(str(event.pop("event", "")), _raw(event)) for event in events),
        Status(2, str(values.get("otel.status_description", ""))) if has_failed else None,
    )


def _groups(trace: _JaegerTrace) -> Iterator[ResourceItems]:
    for key, process in trace.processes.items():
        resource = Resource(_raw({schema.SERVICE: process.service_name, **_values(process.tags)}))
        spans = tuple(_span(span) for span in trace.spans if span.process_id == key)
        yield ResourceItems(resource, (ScopeItems(spans),))
