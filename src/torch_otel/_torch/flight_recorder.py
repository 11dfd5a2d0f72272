"""Torch's record of a rank's latest collectives, read from this process or from a dump."""

import functools
import json
import re
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals
from torch_otel_exporters.records import Attributes

from .. import schema
from . import process_facts, process_group

_MAX_IN_FLIGHT, _MAX_GROUPS, _MAX_MEMBERS = 32, 64, 64
Dump = Mapping[str, Any]


def _is_finished(entry: Dump) -> bool:
    """On gloo an entry's `state` stays `scheduled` (2.13), so `retired` decides too."""
    return bool(entry.get("retired") or entry.get("state") == "completed")


def _is_part_of(entry: Dump, batch: Dump) -> bool:
    """Whether the entry is a call in the batch, or a collective before a batch that has finished."""
    if not entry.get("is_p2p"):
        return _is_finished(batch)
    is_of_sends = batch["profiling_name"].endswith(":coalesced")
    return bool(is_of_sends and batch.get("p2p_seq_id") == entry.get("p2p_seq_id"))


def in_flight(dump: Dump) -> list[Dump]:
    """Each call in a batch has an entry that the older NCCL backend never retires (2.8 to 2.16).

    The `coalesced` entry that follows them in their group tells whether they have finished.
    """
    batches: dict[str, Dump] = {}  # the next such entry of each group
    found: list[Dump] = []
    for entry in reversed(dump.get("entries") or ()):
        group = entry["process_group"][0]
        batch = batches.get(group)
        if entry["profiling_name"].endswith("coalesced"):
            batches[group] = entry
        elif batch and _is_part_of(entry, batch):
            if _is_finished(batch):
                continue
            if not _is_finished(entry) and found[-1] is batch:  # the calls themselves say more
                found.pop()
        if not _is_finished(entry):
            found.append(entry)
    return found[::-1]


def operation(entry: Dump) -> str:
    return str(entry["profiling_name"]).rpartition(":")[2].partition(" ")[0]


def _describe(entry: Dump) -> str:
    number = "" if entry.get("is_p2p") else entry["collective_seq_id"]
    sizes = ",".join("x".join(map(str, size)) for size in (entry.get("input_sizes") or ())[:4])
    return f"{entry['process_group'][0]}#{number} {operation(entry)} [{sizes}]"


def _passed(dump: Dump) -> dict[str, int]:
    """The number of the last collective that this rank has passed in each group.

    The key is the group's name, since its id in `pg_status` means nothing to other ranks.
    """
    passed: dict[str, int] = {}
    collectives = [entry for entry in dump.get("entries") or () if not entry.get("is_p2p")]
    for entry in collectives:
        passed[entry["process_group"][0]] = entry["collective_seq_id"]
    for entry in reversed(in_flight({"entries": collectives})):
        passed[entry["process_group"][0]] = entry["collective_seq_id"] - 1
    return passed


def state(dump: Dump) -> Attributes:
    """What `report` needs to tell who waits for whom."""
    configs = (dump.get("pg_config") or {}).items()
    members = {name: re.findall(r"\d+", config.get("ranks", "")) for name, config in configs}
    small = [(name, ranks) for name, ranks in members.items() if 0 < len(ranks) <= _MAX_MEMBERS]
    return {
        schema.IN_FLIGHT: list(map(_describe, in_flight(dump)[:_MAX_IN_FLIGHT])),
        schema.PASSED: [f"{name}#{last}" for name, last in _passed(dump).items()][:_MAX_GROUPS],
        schema.GROUPS: [f"{name}={','.join(ranks)}" for name, ranks in small][:_MAX_GROUPS],
    }


class _Recorder(NamedTuple):
    """One of torch's recorders that has seen a collective."""

    name: str
    read: Callable[[bool, bool], bytes]  # told whether to give entries, and only the open ones
    counts: list[Dump]  # for each group

    @property
    def may_have_some_in_flight(self) -> bool:
        """With TORCH_NCCL_BLOCKING_WAIT the counts stay at -1 (2.8 to 2.16)."""
        return self.waits or any(g["last_enqueued_collective"] == "-1" for g in self.counts)

    @property
    def waits(self) -> bool:
        counts = self.counts
        return any(g["last_enqueued_collective"] != g["last_completed_collective"] for g in counts)


_OLDER_NCCL, _GLOO = "the older NCCL backend's", "gloo's"


def _readers() -> dict[str, Callable[[bool, bool], bytes]]:
    """From torch 2.15 a hook records `nccl2` and most others, into a recorder for each backend."""
    c10d = sys.modules["torch"]._C._distributed_c10d
    readers = {_OLDER_NCCL: getattr(c10d, "_dump_nccl_trace_json", None)}
    read: Any = getattr(c10d, "_dump_fr_trace_json", None)
    readers[_GLOO] = read
    with job_signals.suppress(TypeError):  # it takes no backend before then
        for name in sorted({"nccl2", *process_group.backend_names()} - {"gloo"}) if read else ():
            (own := functools.partial(read, backend=name))(False, True)
            readers[f"the hook's, for {name}"] = own
    return {name: reader for name, reader in readers.items() if reader}


def _recorders() -> list[_Recorder]:
    """This takes microseconds, and touches no device."""
    readers = _readers() if process_facts.rank_and_world_size() else {}
    counts = {
        name: json.loads(read(False, True)).get("pg_status") for name, read in readers.items()
    }
    return [_Recorder(name, readers[name], [*c.values()]) for name, c in counts.items() if c]


def names_in_use() -> list[str]:
    return [recorder.name for recorder in _recorders()]


class Outline(NamedTuple):
    """What can be told at once, from the counts of collectives."""

    waits: bool | None  # None if the recorder is off, or its counts say nothing
    counts: str  # while these stay the same, so do the entries
    records_batches: bool  # the hook does not see the end of a batch of sends (2.15, 2.16)


def outline() -> Outline:
    if not process_facts.rank_and_world_size():
        return Outline(False, "", True)
    recorders = _recorders()
    is_sure = recorders and not any(r.may_have_some_in_flight for r in recorders)
    waits = any(recorder.waits for recorder in recorders) or (False if is_sure else None)
    has_hook = any(isinstance(recorder.read, functools.partial) for recorder in recorders)
    return Outline(waits, repr([recorder.counts for recorder in recorders]), not has_hook)


def state_now(read_without_gil: Callable[[], bytes | None] | None = None) -> Attributes:
    """Empty if the recorder is off. The entries hold the GIL for up to 0.1 s, so ask seldom.

    The older NCCL backend queries the device for its entries, which may block. So they are read
    only through `read_without_gil`, or through a reader that another backend has put in its place.
    """
    recorders = _recorders()
    merged: dict[str, Any] = {"entries": [], "pg_config": {}}
    for name, read, _ in (r for r in recorders if r.may_have_some_in_flight):
        if name != _OLDER_NCCL or (read_without_gil and not isinstance(read, BuiltinFunctionType)):
            dump = json.loads(read(True, False))
        elif text := read_without_gil and read_without_gil():
            dump = json.loads(text)
        else:
            return {}
        # One group may have gloo beside another backend, and each then counts its calls apart.
        suffix = "/gloo" if name == _GLOO and process_group.backend_names() - {"gloo"} else ""
        for entry in dump.get("entries", ()):
            entry["process_group"][0] += suffix
            merged["entries"].append(entry)
        merged["pg_config"] |= {group + suffix: c for group, c in dump["pg_config"].items()}
    merged["entries"].sort(key=lambda entry: entry["time_created_ns"])
    return state(merged) if recorders else {}
