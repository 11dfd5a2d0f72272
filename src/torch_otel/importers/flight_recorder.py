"""One rank's flight recorder dump, in JSON or as a pickle, as spans."""

import io
import os
import pickle
import re
from typing import Any, NoReturn, TypedDict

import msgspec

from torch_otel_exporters.records import Attributes, SpanRecord
from torch_otel_exporters.values import clean_attributes, clean_text

from .. import schema
from .._torch import flight_recorder
from .archives import PACKED_ENDING
from .source import MAX_RECORD, BadInput, Source

_MAX_CHILDREN = 200


class _Required(TypedDict):
    process_group: tuple[str, str]
    collective_seq_id: int
    profiling_name: str
    time_created_ns: int


class _Entry(_Required, total=False):
    input_sizes: list[list[int]]
    is_p2p: bool
    p2p_seq_id: int
    retired: bool
    state: str


class _Group(TypedDict, total=False):
    ranks: str


class _Dump(TypedDict, total=False):
    entries: list[_Entry]
    pg_config: dict[str, _Group]


class _PlainUnpickler(pickle.Unpickler):
    """Without classes and functions, a pickle can build only plain values, and runs nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadInput(
            f"it is a pickle that names {module:.40}.{name:.40}; a flight recorder dump names no class"
        )


def _load(source: Source) -> _Dump:
    data = bytearray()
    for chunk in source:
        data += chunk
        if len(data) > 4 * MAX_RECORD:
            raise BadInput(
                f"it is larger than a flight recorder dump can be ({4 * MAX_RECORD >> 20} MiB)"
            )
    try:
        loaded: Any = (
            _PlainUnpickler(io.BytesIO(data)).load()
            if source.is_pickle
            else msgspec.json.decode(data)
        )
        dump = msgspec.convert(loaded, _Dump)
    except BadInput:
        raise
    except Exception as error:  # a damaged pickle raises almost anything
        raise BadInput(f"it is damaged, or no flight recorder dump ({error!s:.200})") from None
    if "pg_config" not in dump:
        raise BadInput("it is no flight recorder dump, as it has no pg_config")
    return dump


def read(source: Source) -> tuple[Attributes, list[SpanRecord]]:
    """The rank's resource attributes, and its spans, root first."""
    dump = _load(source)
    numbers = re.findall(r"\d{1,9}", re.sub(rf" \(\d+\)|{PACKED_ENDING}", "", source.path.name))
    if not numbers:
        raise BadInput("a flight recorder dump does not hold its rank, so its name must end in it")
    rank = int(numbers[-1])
    groups = dump["pg_config"].values()
    size = max((len(re.findall(r"\d+", group.get("ranks", ""))) for group in groups), default=0)
    pending = flight_recorder.in_flight(dump)[:_MAX_CHILDREN]
    # A dump has no time of its own, and one without entries has none at all.
    times = [entry["time_created_ns"] for entry in dump.get("entries", ())]
    on_disk = next(path for path in (source.path, *source.path.parents) if path.exists())
    end = max(times, default=on_disk.stat().st_mtime_ns)
    trace_id, root_id = (int.from_bytes(os.urandom(length), "big") for length in (16, 7))
    start = min((entry["time_created_ns"] for entry in pending), default=end)
    attributes = clean_attributes(flight_recorder.state(dump))
    root_name = f"{schema.FLIGHT_RECORD} rank {rank}"
    spans = [SpanRecord(trace_id, root_id, 0, root_name, start, end, attributes)]
    for span_id, entry in enumerate(pending, root_id + 1):
        facts = {
            schema.COLLECTIVE: flight_recorder.operation(entry),
            schema.COLLECTIVE_GROUP: entry["process_group"][0],
            schema.COLLECTIVE_SEQUENCE: entry["collective_seq_id"],
            schema.UNFINISHED: True,
        }
        name = clean_text(entry["profiling_name"], 256) or schema.UNNAMED
        began = entry["time_created_ns"]
        spans.append(
            SpanRecord(trace_id, span_id, root_id, name, began, end, clean_attributes(facts))
        )
    return {schema.RANK: rank, schema.WORLD_SIZE: size or None}, spans
