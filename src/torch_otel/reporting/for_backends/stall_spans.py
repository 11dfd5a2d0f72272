"""A stall as a span, since a trace store shows nothing of a step until that has ended."""

from torch_otel_exporters.records import Attributes, LogRecord, SpanRecord, random_id

from ... import schema

_PAUSES = ("compile", "checkpoint", "profiler", "busy", "idle")
_WAITS = ("collective", "device")
_LONG_WAIT = (
    60.0  # seconds; before then, a rank may be waiting for a download or a peer's checkpoint
)


def seconds_stalled(record: LogRecord) -> float:
    """0 unless the record tells of a stall that a report would tell of too."""
    facts = record.attributes
    seconds: float = facts.get(schema.STALLED_FOR) or facts.get(schema.STUCK_FOR, 0.0)
    return seconds if seconds >= schema.LEAST_HANG and schema.OPEN_SPAN not in facts else 0.0


def span_for(record: LogRecord, resource: Attributes, has_stepped: bool) -> SpanRecord | None:
    facts, seconds = record.attributes, seconds_stalled(record)
    activity = facts.get(schema.STALL_ACTIVITY)
    if not seconds or activity in _PAUSES:
        return None
    is_starting = not has_stepped and schema.STEP_NUMBER not in facts
    is_error = not (activity in _WAITS or is_starting) or seconds >= _LONG_WAIT
    parent = record.span_id if schema.STEP_NUMBER in facts else 0
    ids = record.trace_id or random_id(16), random_id(8), parent
    attributes = {**facts, schema.ERROR_TYPE: "stalled"} if is_error else facts
    times = record.time - round(seconds * 1e9), record.time
    rank = f" rank {resource.get(schema.RANK)}" if resource.get(schema.WORLD_SIZE, 1) > 1 else ""
    error = record.body if is_error else None
    return SpanRecord(*ids, schema.STALL + rank, *times, attributes, error=error)
