"""Records as OTLP JSON, the format of run folders."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from .. import records
from ..records import SCOPE, Attributes, Instrument, Link, LogRecord, Points, SpanRecord

_CUMULATIVE = 2
_INFO, _WARN = 9, 13
_SCALARS: dict[type, str] = {str: "stringValue", bool: "boolValue", float: "doubleValue"}
dumps = msgspec.json.Encoder().encode


def _value(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is int:
        return {"intValue": str(value)}
    if kind in _SCALARS:
        return {_SCALARS[kind]: value}
    return {"arrayValue": {"values": [_value(item) for item in value]}}


def pairs(attributes: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes]


def _link(link: Link) -> dict[str, Any]:
    ids = {"traceId": f"{link.trace_id:032x}", "spanId": f"{link.span_id:016x}"}
    rest = {"traceState": link.trace_state, "attributes": pairs((link.attributes or {}).items())}
    return {**ids, **{key: value for key, value in rest.items() if value}}


def scope(name: str = SCOPE, version: str = records.VERSION) -> dict[str, str]:
    return {"name": name, "version": version} if version else {"name": name}


def _request(signal: str, resource: Attributes, scopes: list[dict[str, Any]]) -> dict[str, Any]:
    versioned = {**resource, records.FORMAT_ATTRIBUTE: records.FORMAT_VERSION}
    group = {"resource": {"attributes": pairs(versioned.items())}, f"scope{signal}": scopes}
    return {f"resource{signal}": [group]}


def spans_request(resource: Attributes, spans: Sequence[SpanRecord]) -> dict[str, Any]:
    by_scope: dict[tuple[str, str], list[dict[str, Any]]] = {}
    # Profiles share one attribute dict among thousands of spans.
    encoded: dict[int, msgspec.Raw] = {}
    last_trace, trace_text = 0, ""
    for span in spans:
        if span.trace_id != last_trace:
            last_trace, trace_text = span.trace_id, f"{span.trace_id:032x}"
        attributes = encoded.get(id(span.attributes))
        if attributes is None:
            attributes = msgspec.Raw(dumps(pairs(span.attributes.items())))
            encoded[id(span.attributes)] = attributes
        item: dict[str, Any] = {
            "traceId": trace_text,
            "spanId": f"{span.span_id:016x}",
            "name": span.name,
            "kind": span.kind,
            "flags": span.flags,
            "startTimeUnixNano": str(span.start),
            "endTimeUnixNano": str(span.end),
            "attributes": attributes,
        }
        if span.parent_id:
            item["parentSpanId"] = f"{span.parent_id:016x}"
        if span.events:
            item["events"] = [
                {"name": name, "timeUnixNano": str(time), "attributes": pairs(details.items())}
                for name, time, details in span.events
            ]
        if span.links:
            item["links"] = list(map(_link, span.links))
        if span.trace_state:
            item["traceState"] = span.trace_state
        if span.error is not None:
            item["status"] = {"code": 2, "message": span.error}
        elif span.ok:
            item["status"] = {"code": 1}
        by_scope.setdefault((span.scope, span.scope_version), []).append(item)
    scopes = [{"scope": scope(*key), "spans": items} for key, items in by_scope.items()]
    return _request("Spans", resource, scopes)


def logs_request(resource: Attributes, logs: Sequence[LogRecord]) -> dict[str, Any]:
    items = []
    for record in logs:
        item = {
            "timeUnixNano": str(record.time),
            "observedTimeUnixNano": str(record.time),
            "severityNumber": _WARN if record.is_warning else _INFO,
            "severityText": "WARN" if record.is_warning else "INFO",
            "body": _value(record.body),
            "attributes": pairs(record.attributes.items()),
        }
        if record.trace_id:
            item.update(traceId=f"{record.trace_id:032x}", spanId=f"{record.span_id:016x}")
        items.append(item)
    return _request("Logs", resource, [{"scope": scope(), "logRecords": items}])


def metrics_request(resource: Attributes, points: Points, start: int, now: int) -> dict[str, Any]:
    by_instrument: dict[Instrument, list[dict[str, Any]]] = {}
    for (instrument, labels), value in points.items():
        point: dict[str, Any] = {
            "attributes": pairs(labels),
            "startTimeUnixNano": str(start),
            "timeUnixNano": str(now),
        }
        if instrument.kind == "histogram":
            total, least, buckets = value
            point.update(
                count=str(sum(buckets)),
                sum=total,
                min=least,
                bucketCounts=[str(count) for count in buckets],
                explicitBounds=list(instrument.bounds),
            )
        elif isinstance(value, int):
            point["asInt"] = str(value)
        else:
            point["asDouble"] = value
        by_instrument.setdefault(instrument, []).append(point)
    metrics = [_metric(instrument, data) for instrument, data in by_instrument.items()]
    return _request("Metrics", resource, [{"scope": scope(), "metrics": metrics}])


def _metric(instrument: Instrument, points: list[dict[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {"dataPoints": points}
    if instrument.kind != "gauge":
        data["aggregationTemporality"] = _CUMULATIVE
    if instrument.kind == "counter":
        data["isMonotonic"] = True
    return {
        "name": instrument.name,
        "unit": instrument.unit,
        "description": instrument.description,
        "sum" if instrument.kind == "counter" else instrument.kind: data,
    }
