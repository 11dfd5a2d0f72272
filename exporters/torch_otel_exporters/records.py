"""Plain records that pass between a job, its courier and the encoders."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

Attributes = dict[str, Any]
Labels = tuple[tuple[str, Any], ...]

SCOPE = "torch_otel"
VERSION = "0.1.0"  # of the package, and so of its instrumentation scope
INTERNAL = 1  # a span kind, in OTLP's numbering
INTERRUPTED = "torch_otel.interrupted"
SIGNAL = "torch_otel.signal"
OPEN_SPAN = "torch_otel.open_span"
STILL_OPEN = "torch_otel.still_open"
PROCESS_STATE = "torch_otel.process.state"
RUNNING, ENDED, CUT_SHORT = "running", "ended", "cut_short"
DROPPED = "torch_otel.dropped"
DROP_REASON = "reason"
DROP_SIGNAL = "signal"
FORMAT_ATTRIBUTE = "torch_otel.format.version"
FORMAT_VERSION = 1

TRACES, METRICS, LOGS = SIGNALS = ("traces", "metrics", "logs")


class SpanEvent(NamedTuple):
    name: str
    time: int
    attributes: Attributes


class Link(NamedTuple):
    """A span's reference to a span that is not its parent."""

    trace_id: int
    span_id: int
    attributes: Attributes | None = None
    trace_state: str = ""

    @classmethod
    def to(cls, context: Any, attributes: Attributes | None = None) -> Link:
        """A link to an OpenTelemetry `SpanContext`."""
        return cls(context.trace_id, context.span_id, attributes, context.trace_state.to_header())


class SpanRecord(NamedTuple):
    """A span as it is exported. Times are Unix nanoseconds, and `end` is 0 while it is open."""

    trace_id: int
    span_id: int
    parent_id: int  # 0 for a root
    name: str
    start: int
    end: int
    attributes: Attributes
    events: Sequence[SpanEvent] = ()
    links: Sequence[Link] = ()
    error: str | None = None
    kind: int = INTERNAL
    scope: str = SCOPE
    ok: bool = False
    trace_state: str = ""
    has_remote_parent: bool = False
    scope_version: str = VERSION

    @property
    def flags(self) -> int:
        """Sampled, as all that we export is; and that we know where its parent is, and where."""
        return 0x301 if self.has_remote_parent else 0x101

    def pack(self) -> tuple[Any, ...]:
        """As plain tuples, the only kind that `marshal` takes."""
        if self.events or self.links:
            events, links = list(map(tuple, self.events)), list(map(tuple, self.links))
            return tuple(self._replace(events=events, links=links))  # type: ignore[arg-type]
        return self[:]

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> SpanRecord:
        span = cls._make(packed)
        if span.events or span.links:
            events, links = map(SpanEvent._make, span.events), map(Link._make, span.links)
            return span._replace(events=list(events), links=list(links))
        return span


SPAN_DEFAULTS = tuple(SpanRecord._field_defaults.values())  # of the fields after `attributes`


class LogRecord(NamedTuple):
    """A log record, tied to a span if the ids are not 0."""

    time: int
    body: str
    attributes: Attributes
    trace_id: int = 0
    span_id: int = 0
    is_warning: bool = True


class Instrument(NamedTuple):
    """A metric's definition. `bounds` are a histogram's bucket limits."""

    name: str
    kind: str  # "counter", "gauge" or "histogram"
    unit: str
    description: str
    bounds: tuple[float, ...] = ()


# A counter's increase, a gauge's value, or a histogram's (sum, minimum, bucket counts).
PointValue = Any
Points = dict[tuple[Instrument, Labels], PointValue]

DROPPED_INSTRUMENT = Instrument(
    DROPPED, "counter", "{item}", "Spans, metric points and log records that were lost."
)


def add_point(points: Points, instrument: Instrument, labels: Labels, value: PointValue) -> None:
    """Fold one measurement, or a batch of them, into running totals."""
    key = (instrument, labels)
    known = points.get(key)
    if known is None or instrument.kind == "gauge":
        points[key] = value
    elif instrument.kind == "counter":
        points[key] = known + value
    else:
        buckets = [a + b for a, b in zip(known[2], value[2], strict=True)]
        points[key] = (known[0] + value[0], min(known[1], value[1]), buckets)


def pack_points(points: Points) -> list[Any]:
    """As plain tuples, the only kind that `marshal` takes."""
    return [(tuple(instrument), labels, value) for (instrument, labels), value in points.items()]


def unpack_points(packed: list[Any]) -> Points:
    return {(Instrument._make(instrument), labels): value for instrument, labels, value in packed}


def add_points(totals: Points, points: Points) -> None:
    for (instrument, labels), value in points.items():
        add_point(totals, instrument, labels, value)


def random_id(size: int) -> int:
    """Of 8 bytes for a span, and 16 for a trace."""
    return int.from_bytes(os.urandom(size), "big")


def drop_labels(reason: str, signal: str) -> Labels:
    return ((DROP_REASON, reason), (DROP_SIGNAL, signal))
