"""The parts of OTLP JSON that reports read, as msgspec structs. Other fields are ignored.

Attributes stay as raw bytes until `decode_attributes` is called, because most spans are skipped.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Any

import msgspec

from torch_otel_exporters.records import Attributes


class Message(msgspec.Struct, rename="camel", gc=False):
    """An OTLP message, whose field names are camelCase in JSON."""


class _Value(Message):
    """An attribute's value. At most one field is set."""

    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: dict[str, list[_Value]] | None = None

    def plain(self) -> Any:
        if self.double_value is not None:
            return self.double_value
        if self.int_value is not None:
            return self.int_value
        if self.array_value is not None:
            return [item.plain() for item in self.array_value.get("values", ())]
        return self.bool_value if self.string_value is None else self.string_value


class _Pair(Message):
    """One attribute."""

    key: str
    value: _Value = msgspec.field(default_factory=_Value)


class SpanEvent(Message):
    """An event on a span."""

    name: str = ""
    attributes: msgspec.Raw = msgspec.Raw()


class Status(Message):
    """A span's status."""

    code: int | str = 0  # protobuf libraries write the name of the code
    message: str = ""


class OtlpSpan(Message):
    """A span, with its attributes not yet decoded."""

    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    attributes: msgspec.Raw = msgspec.Raw()
    events: tuple[SpanEvent, ...] = ()
    status: Status | None = None


class _Point(Message):
    """A data point of a sum or of a histogram."""

    attributes: msgspec.Raw = msgspec.Raw()
    start_time_unix_nano: int = 0
    time_unix_nano: int = 0
    as_int: int | None = None
    as_double: float | None = None
    count: int = 0
    sum: float | None = None
    min: float | None = None


class _Data(Message):
    """The points of a sum or of a histogram."""

    data_points: tuple[_Point, ...] = ()


class OtlpMetric(Message):
    """A metric. Gauges have neither `sum` nor `histogram`."""

    name: str
    sum: _Data | None = None
    histogram: _Data | None = None


class OtlpLog(Message):
    """A log record."""

    time_unix_nano: int = 0
    trace_id: str = ""
    span_id: str = ""
    attributes: msgspec.Raw = msgspec.Raw()


class ScopeItems(Message):
    """The spans, metrics or log records of one instrumentation scope."""

    spans: tuple[OtlpSpan, ...] = ()
    metrics: tuple[OtlpMetric, ...] = ()
    log_records: tuple[OtlpLog, ...] = ()


class Resource(Message):
    """What describes the process that sent the data."""

    attributes: msgspec.Raw = msgspec.Raw()


class ResourceItems(Message):
    """The spans, metrics or log records of one resource."""

    resource: Resource = msgspec.field(default_factory=Resource)
    scope_spans: tuple[ScopeItems, ...] = ()
    scope_metrics: tuple[ScopeItems, ...] = ()
    scope_logs: tuple[ScopeItems, ...] = ()
    instrumentation_library_spans: tuple[ScopeItems, ...] = ()  # as Grafana's download has them

    @property
    def spans(self) -> Iterator[OtlpSpan]:
        scopes = (*self.scope_spans, *self.instrumentation_library_spans)
        return (span for scope in scopes for span in scope.spans)


class OtlpRequest(Message):
    """One export request, which is one line of a file."""

    resource_spans: tuple[ResourceItems, ...] = ()
    resource_metrics: tuple[ResourceItems, ...] = ()
    resource_logs: tuple[ResourceItems, ...] = ()

    @property
    def groups(self) -> tuple[ResourceItems, ...]:
        return *self.resource_spans, *self.resource_metrics, *self.resource_logs


_decode_pairs = msgspec.json.Decoder(list[_Pair] | None, strict=False).decode


def hex_id(text: str) -> str:
    """OTLP writes ids in hexadecimal, but Tempo writes them in Base64, as protobuf libraries do."""
    return base64.b64decode(text).hex() if text.endswith("=") else text


def decode_attributes(raw: msgspec.Raw) -> Attributes:
    return {pair.key: pair.value.plain() for pair in _decode_pairs(raw) or ()} if raw else {}
