"""The form in which a trace store holds what `report` needs of a process.

A summary is MessagePack, compressed with zlib, written in Base64, and cut into attributes that
are short enough for Tempo. Stores change or drop a span's resource and the types of its
attributes, so the summary holds its own resource, and the span's attributes are all text.
"""

import base64
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from torch_otel_exporters.records import Attributes

from .. import schema
from .run import Note, Row, Total

VERSION = 1
LONGEST_INTERVAL = 60.0  # seconds between two summaries of a process that is running
LONGEST_TRACE = 3600  # seconds; a `torch.run` span is sent with each new one
_CHARACTERS_IN_AN_ATTRIBUTE, _ATTRIBUTES_IN_A_SPAN = 2000, 32
_MOST_UNPACKED = 256 << 20
DAMAGED = (msgspec.DecodeError, zlib.error, ValueError, TypeError, LookupError)


class StoredTotal(NamedTuple):
    metric: str
    labels: dict[str, str]
    total: Total


class Summary(msgspec.Struct, omit_defaults=True, gc=False):
    """What one process has reported since its last summary."""

    version: int
    resource: Attributes
    sent_at: int
    last_seen: int  # as `Process.last_seen`
    spans: list[Row] = []
    notes: list[Note] = []
    step_lists: list[Attributes] = []  # as `pack_steps` gives them
    samples: dict[int, bytes] = {}  # by thread, as `pack_samples` gives them
    # All of the process's totals as `StoredTotal`, or empty if none has changed. A report needs
    # only the last of them, so they are decoded apart.
    totals: bytes = b""
    totals_since: int = 0
    slow_steps_left_out: int = 0
    is_last: bool = False


class Place(NamedTuple):
    """See `schema.SUMMARY_PLACE`."""

    writer: str
    number: int
    part: int
    parts: int


encode = msgspec.msgpack.Encoder().encode
_decode_summary = msgspec.msgpack.Decoder(Summary).decode
decode_totals = msgspec.msgpack.Decoder(list[StoredTotal]).decode


def _unzip(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MOST_UNPACKED)


def _cut(text: str, size: int) -> list[str]:
    return [text[at : at + size] for at in range(0, len(text), size)]


def pack(summary: Summary) -> str:
    return base64.b64encode(zlib.compress(encode(summary))).decode()


def unpack(text: str) -> Summary:
    return _decode_summary(_unzip(base64.b64decode(text, validate=True)))


def to_attributes(text: str, writer: str, number: int) -> Iterator[Attributes]:
    """Those of each span that it takes to hold a packed summary."""
    parts = _cut(text, _CHARACTERS_IN_AN_ATTRIBUTE * _ATTRIBUTES_IN_A_SPAN)
    for index, part in enumerate(parts):
        pieces = enumerate(_cut(part, _CHARACTERS_IN_AN_ATTRIBUTE))
        data = {f"{schema.SUMMARY_DATA}.{at}": piece for at, piece in pieces}
        yield {schema.SUMMARY_PLACE: f"{writer}/{number}/{index}/{len(parts)}", **data}


def from_attributes(attributes: Attributes) -> tuple[Place, str]:
    """One span's place, and its part of the packed summary."""
    writer, *numbers = attributes[schema.SUMMARY_PLACE].split("/")
    pieces = (attributes.get(f"{schema.SUMMARY_DATA}.{at}") for at in itertools.count())
    return Place(writer, *map(int, numbers)), "".join(itertools.takewhile(bool, pieces))  # type: ignore[arg-type]


def pack_steps(lists: Attributes) -> Attributes:
    """Numbers become differences, and a start becomes its distance from the last end plus the gap.

    Both are then nearly always the same, which compresses well.
    """
    numbers = lists[schema.STEPS_NUMBERS]
    offsets, durations, gaps = _timing(lists)
    ends = map(operator.add, offsets, durations)
    return lists | {
        schema.STEPS_NUMBERS: list(map(operator.sub, numbers, [0, *numbers])),
        schema.STEPS_OFFSETS: [
            offset - end - gap for offset, end, gap in zip(offsets, [0, *ends], gaps, strict=False)
        ],
    }


def unpack_steps(lists: Attributes) -> Attributes:
    offsets, end = [], 0
    for distance, duration, gap in zip(*_timing(lists), strict=True):
        offsets.append(end + gap + distance)
        end = offsets[-1] + duration
    numbers = list(itertools.accumulate(lists[schema.STEPS_NUMBERS]))
    return lists | {schema.STEPS_NUMBERS: numbers, schema.STEPS_OFFSETS: offsets}


def _timing(lists: Attributes) -> Iterator[list[int]]:
    zeros = [0] * len(lists[schema.STEPS_NUMBERS])
    keys = schema.STEPS_OFFSETS, schema.STEPS_DURATIONS, schema.STEPS_GAPS
    return (lists.get(key, zeros) for key in keys)


def pack_samples(texts: list[str]) -> bytes:
    """They stay compressed in a report's memory, as most are never looked at."""
    return zlib.compress("\n".join(texts).encode())


def unpack_samples(stored: Iterable[str | bytes]) -> Iterator[str]:
    """A damaged item gives an empty text, which the reader of samples then counts as lost."""
    for item in stored:
        try:
            yield from [item] if isinstance(item, str) else _unzip(item).decode().split("\n")
        except DAMAGED:
            yield ""
