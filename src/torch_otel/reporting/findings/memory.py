"""Memory that keeps growing, and deaths for want of it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import schema
from .. import memory_use, words
from ..memory_use import Growth
from ..run import Process, Row, Run
from .common import Finding

_WHOSE = {
    "job": "the process's memory",
    "workers": "the memory of its DataLoader workers",
    "device": "the memory of its tensors on the device",
}
_REFUSED = re.compile(
    r"^\S*MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory|bad_alloc"
)
_WORKER_KILLED = re.compile(
    r"DataLoader worker \(pid.*(killed by signal: Killed|exited unexpectedly)"
)
_NEARLY_FULL = 0.05
EXPANDABLE_SEGMENTS = (
    "Let the allocator grow its blocks instead of keeping many: "
    "set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
)


class OutOfMemory(NamedTuple):
    """What shows that a process ended for want of memory."""

    text: str
    details: dict[str, Any]
    fix: str | None = None


def _grew(growth: Growth) -> str:
    sizes = f"from {words.size(growth.first)} to {words.size(growth.last)}"
    return f"{_WHOSE[growth.holder]} grew by {words.size(growth.per_step)} a step, {sizes}"


def _on_the_device(process: Process, row: Row) -> OutOfMemory:
    figures = {
        name: row.get(key) for name, key in schema.OUT_OF_MEMORY.items() if key in row.attributes
    }
    requested, unused, allocated = (
        figures.get(name, 0) for name in ("requested", "unused", "allocated")
    )
    capacity, growth = figures.get("capacity", 0), memory_use.growth_of(process, "device")
    elsewhere = capacity - figures.get("free", 0) - allocated - unused
    text = (
        f"The device ran out of memory: {words.size(requested)} were asked for, while tensors held "
    )
    text += f"{words.size(allocated)} of its {words.size(capacity)}. "
    fix = None
    if growth and growth.last - growth.first > max(requested, unused):
        cause, text = "growth", f"{text}The cause is growth: {_grew(growth)}."
    elif unused >= requested and unused > 0.1 * allocated:
        cause, fix = "fragmentation", EXPANDABLE_SEGMENTS
        text += f"The cause is fragmentation: the allocator held another {words.size(unused)}, in pieces too small."
    elif elsewhere > 0.25 * capacity and elsewhere >= requested:
        cause = "held_elsewhere"
        text += f"Other processes or libraries held {words.size(elsewhere)} of it."
    elif len(process.steps) > 2:
        cause = "large_batch"
        text += "Earlier steps fitted, and no steady growth was seen, so this one needed more, as a large batch does."
    else:
        cause, text = "does_not_fit", f"{text}It did not fit from the start."
    details = {"memory": "device", "cause": cause, "allocator": figures}
    return OutOfMemory(text, details | {"bytes_per_step": growth and growth.per_step}, fix)


def out_of_memory(process: Process, row: Row, error: str | None) -> OutOfMemory | None:
    """`row` is the span with which the process ended, and `error` is None if it was killed."""
    if schema.OUT_OF_MEMORY["requested"] in row.attributes:
        return _on_the_device(process, row)
    may_be_killed = (
        row.get(schema.SIGNAL, "SIGKILL") == "SIGKILL"
        if error is None
        else _WORKER_KILLED.search(error)
    )
    is_refused = bool(error and _REFUSED.search(error))
    if not (may_be_killed or is_refused):
        return None
    growths = [growth for growth in memory_use.growths_of(process) if growth.holder != "device"]
    kills = memory_use.kills_at_the_end(process)
    limit, left = memory_use.room_of(process, "job") or (0, 0)
    is_full = left < _NEARLY_FULL * limit
    is_known_kill = error is not None or schema.SIGNAL in row.attributes
    if not (kills or is_refused or is_full or (growths and is_known_kill)):
        return None
    evidence = []
    if kills:
        killed = words.count(kills, "process")
        evidence.append(f"the kernel killed {killed} of its cgroup for memory")
    evidence += map(_grew, growths)
    if not growths and (readings := memory_use.readings_of(process)):
        evidence.append(f"it last held {words.size(readings[-1].job << 10)}")
    if limit:
        evidence.append(
            f"{words.size(left)} of the {words.size(limit)} that it may use were last seen free"
        )
    verdict = "It ran out of memory" if kills or is_refused else "It probably ran out of memory"
    details = {"memory": "host", "kills": kills, "limit": limit or None}
    details["bytes_per_step"] = max((growth.per_step for growth in growths), default=None)
    return OutOfMemory(f"{verdict}{': ' if evidence else ''}{'; '.join(evidence)}.", details)


def _runs_out(
    process: Process, growth: Growth, peers: list[tuple[Process, Growth]]
) -> tuple[str, int | None]:
    """The ranks of one host use up its memory together."""
    if not (room := memory_use.room_of(process, growth.holder)):
        return "", None
    host, pace = process.resource.get(schema.HOST), growth.per_step
    if growth.holder != "device":
        pace = sum(
            g.per_step
            for p, g in peers
            if p.resource.get(schema.HOST) == host and p.attempt == process.attempt
        )
    latest = next(reversed(process.steps)).number if process.steps else growth.steps
    step = latest + round(max(0, room[1]) / pace)
    return (
        f" At that pace, the {words.size(room[0])} that it may use run out at about step {step:,}.",
        step,
    )


def find_memory_growth(run: Run) -> Iterator[Finding]:
    for holder in memory_use.HOLDERS:
        found = [(p, growth) for p in run.processes if (growth := memory_use.growth_of(p, holder))]
        if not found:
            continue
        process, growth = max(found, key=lambda pair: pair[1].per_step)
        text = _grew(growth)
        outlook, step = _runs_out(process, growth, found)
        ranks = {peer.rank for peer, _ in found}
        message = (
            f"On {words.ranks(ranks)}: {text}."
            if run.rank_count > 1
            else f"{text[0].upper()}{text[1:]}."
        )
        details = {"memory": holder, "bytes_per_step": growth.per_step, "runs_out_at_step": step}
        rank = process.rank if len(ranks) == 1 else None
        yield Finding("memory_growth", message + outlook, 0.0, rank, None, details)
