"""The records of a TORCH_TRACE log that describe compiles."""

import collections
import datetime
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from ..kineto.kineto_reader import nanoseconds, whole
from ..source import MAX_RECORD, BadInput, Source, too_deep, too_long

_PREFIX = re.compile(rb"[VDIWEF](\d\d)(\d\d) (\d\d):(\d\d):(\d\d)\.(\d{1,6}) +\d+ .*?:\d+\] (?=\{)")
_WANTED = re.compile(
    rb'"(?:chromium_event|(?:bwd_)?compilation_metrics|recompile_reasons|dynamo_graph_break_reason)"'
)
_TIME = re.compile(rb"\d{4}[-/]\d\d[-/]\d\dT?|\d\d:\d\d:\d\d(?:[.,]\d+)?|\d+\.\d+|\d{9,}")
# These are the rank prefixes of torch, srun and mpirun. Torchrun's `[default0]:` is a local rank.
_RANK = re.compile(rb"(?:\[rank|^|\[\d+,)(\d{1,7})(?:\]|:)")
NO_COMPILES = "it is a TORCH_TRACE log with no compiles in it"
_MAX_PREFIX = 200
_QUARTER_HOUR = 900 * 10**9
_DAY = 86400 * 10**9

EVENT, METRICS, REASONS, GRAPH_BREAK = "event", "metrics", "reasons", "graph_break"


class ChromiumEvent(NamedTuple):
    """The start (phase `B`) or end (`E`) of a part of a compile, or an instant (`i`) in it."""

    phase: str
    name: str
    time: int  # Unix nanoseconds
    fields: dict[str, Any]


class Record(NamedTuple):
    """One line of the log, with its payload."""

    kind: str
    clock: int  # local time as nanoseconds into a leap year, since a line gives no year
    compile_id: str | None
    content: Any  # by kind: a ChromiumEvent, a dict of metrics, a list of reasons, or text


@dataclass
class Log:
    """The records of one log file, in the order in which they were written."""

    records: list[Record] = field(default_factory=list)
    rank: int | None = None
    clock_offset: int = 0  # what makes a record's clock a Unix time


class _Entry(NamedTuple):
    writer: bytes  # what a launcher put before the line, less any time
    prefix: re.Match[bytes] | None
    payload: list[bytes]


def _writer(before: bytes) -> bytes:
    return _TIME.sub(b"", before).strip() if before else before


def _entries(source: Source) -> Iterator[_Entry]:
    """Each wanted line, with the lines of its payload. Those of several ranks may be mixed."""
    latest: dict[bytes, _Entry] = {}
    size = 0
    for line in source.lines():
        text = line.rstrip(b"\r")
        before, tab, content = text.partition(b"\t")
        if tab and len(before) <= _MAX_PREFIX:
            if entry := latest.get(_writer(before)):
                entry.payload.append(content)
                if (size := size + len(text)) > MAX_RECORD:
                    raise too_long()
            continue
        prefix, is_wanted = _PREFIX.search(text, 0, 1024), _WANTED.search(text, 0, 1024)
        if prefix is None:
            if is_wanted:
                yield _Entry(b"", None, [])
            continue
        writer, size = _writer(text[: prefix.start()]), 0
        # Torch puts its own rank before a line, and not before the payload.
        names = {writer, re.sub(rb"\[rank\d+\]:$", b"", writer).strip()}
        if ended := latest.get(writer):
            yield ended
        for name in names:
            latest.pop(name, None)
        if is_wanted:
            latest |= dict.fromkeys(names, _Entry(writer, prefix, []))
    yield from (entry for name, entry in latest.items() if name == entry.writer)


def _compile_id(envelope: dict[str, Any]) -> str | None:
    autograd, frame = envelope.get("compiled_autograd_id"), envelope.get("frame_id")
    parts = [] if autograd is None else [f"!{autograd}"]
    parts += [] if frame is None else [f"{frame}/{envelope.get('frame_compile_id')}"]
    return "/".join(parts) or None


def _clock(prefix: re.Match[bytes]) -> int:
    month, day, hour, minute, second = map(int, prefix.groups()[:5])
    moment = datetime.datetime(2000, month, day, hour, minute, second)
    elapsed = moment - datetime.datetime(2000, 1, 1)
    return int(elapsed.total_seconds()) * 10**9 + int(prefix[6].ljust(9, b"0"))


def _content(envelope: dict[str, Any], payload: str) -> tuple[str, Any] | None:
    if "chromium_event" in envelope:
        event = json.loads(payload, parse_float=Decimal)
        fields = event.get("args") or {}
        fields = {k: float(v) if isinstance(v, Decimal) else v for k, v in fields.items()}
        time = nanoseconds(event["ts"])
        if not 0 < time < 1 << 63:
            raise ValueError
        return EVENT, ChromiumEvent(str(event["ph"]), str(event["name"]), time, fields)
    metrics = envelope.get("compilation_metrics") or envelope.get("bwd_compilation_metrics")
    if metrics:
        return METRICS, {"is_forward": "compilation_metrics" in envelope, **metrics}
    name = envelope.get("artifact", {}).get("name")
    if name == "recompile_reasons":
        if payload.startswith("["):
            return REASONS, [str(reason) for reason in json.loads(payload)]
        return REASONS, [payload]  # a single reason is logged bare
    return (GRAPH_BREAK, payload) if name == "dynamo_graph_break_reason" else None


def read(source: Source) -> list[Log]:
    """One log for each rank whose lines are in the file."""
    logs: dict[bytes, Log] = collections.defaultdict(Log)
    unreadable = altered = 0
    for writer, prefix, payload_lines in _entries(source):
        if prefix is None:
            unreadable += 1
            continue
        log, line, payload = logs[writer], prefix.string, b"\n".join(payload_lines)
        try:
            envelope = json.loads(line[prefix.end() :].decode(), strict=False)
            if found := _content(envelope, payload.decode()):
                kind, content = found
                log.records.append(Record(kind, _clock(prefix), _compile_id(envelope), content))
        except RecursionError:
            raise too_deep() from None
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError):
            unreadable += 1
            continue
        log.rank = whole(envelope.get("rank")) if log.rank is None else log.rank
        checksum = envelope.get("has_payload")
        altered += checksum not in (None, hashlib.md5(payload, usedforsecurity=False).hexdigest())
    if unreadable:
        source.warnings.append(f"{unreadable} records are truncated or damaged, and were left out")
    if altered:
        source.warnings.append(
            f"{altered} payloads do not match their checksums, and were used as they are"
        )
    logs = {writer: log for writer, log in logs.items() if log.records}
    if not logs:
        raise BadInput(NO_COMPILES)
    for writer, log in logs.items():
        log.clock_offset = _clock_offset(log, source)
        if log.rank is None and (rank := _RANK.search(writer)):
            log.rank = int(rank[1])
    return list(logs.values())


def _clock_offset(log: Log, source: Source) -> int:
    """A line's own time has no year or zone. Both follow from any record with a Unix time."""
    for record in log.records:
        known: int | None = record.content.time if record.kind == EVENT else None
        if record.kind == METRICS and isinstance(record.content.get("start_time"), (int, float)):
            known = int(record.content["start_time"] * 1e9)
        if known:
            return round((known - record.clock) / _QUARTER_HOUR) * _QUARTER_HOUR
    source.warnings.append("it does not say its year or time zone; this year and UTC were assumed")
    new_year = datetime.datetime(datetime.date.today().year, 1, 1, tzinfo=datetime.timezone.utc)
    missing_leap_day = new_year.year % 4 != 0 and log.records[0].clock > 60 * _DAY
    return int(new_year.timestamp()) * 10**9 - missing_leap_day * _DAY
