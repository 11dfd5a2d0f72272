"""Fits a trace's events into a number of spans, keeping every category's count and total time."""

from __future__ import annotations

import functools
import heapq
import re
from dataclasses import dataclass
from typing import Any

from ...adapters.calls.ranges import COLLECTIVE_RANGE
from .kineto_reader import WORK, KinetoEvent
from .kineto_tree import GRAPH_CALL, LOOKUP, PREGRAPH, PROFILER_STEP, REGION

_PINNED = (LOOKUP, REGION, PREGRAPH, GRAPH_CALL, PROFILER_STEP)
_COMMUNICATION_KERNEL = re.compile(
    r"""^(void\s)?\w{0,4}ccl | nvshmem | rocshmem | mscclpp
    | (deep_?ep|pplx|moe_?comm|hybrid_?ep).*(dispatch|combine|notify|barrier)
    | (inter|intra)node(_ll)?::.*(dispatch|combine|notify|barrier)
    | all_?reduce | all_?gather | reduce_?scatter | all_?to_?all | all2all | cross_device_reduce""",
    re.IGNORECASE | re.VERBOSE,
)
_MAX_NAMED_FOLDS = 200
_TIER = 1 << 64  # more than any duration, so a score in a higher tier always wins
# A kernel outranks a host operator unless that is this many times longer.
_GPU_WEIGHT = 16


@dataclass
class Fold:
    """Events of one category, and usually of one name, that share a single span."""

    place: Any
    category: str
    name: str | None  # None for the rest of a category
    start: int
    end: int
    count: int = 0
    time: int = 0

    def absorb(self, other: Fold) -> None:
        self.count += other.count
        self.time += other.time
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)


@functools.lru_cache(maxsize=4096)
def _communicates(kernel: str) -> bool:
    """Triton's kernels are named after the operators around them, and arguments after anything."""
    name = kernel.replace("(anonymous namespace)", "").partition("<")[0].partition("(")[0]
    return not name.startswith("triton_") and bool(_COMMUNICATION_KERNEL.search(name))


def is_collective(event: KinetoEvent) -> bool:
    """Whether this work on the device is communication between ranks."""
    is_said = event.category == "collective_comm" or bool(event.args and event.args.collective)
    return is_said or _communicates(event.name)


def _scores(events: list[KinetoEvent], budget: int) -> list[int]:
    """How much each event deserves a span of its own.

    Dynamo's events, steps and collectives come first, then the longest kernels, then the rest by
    duration.
    """
    names = {event.name for event in events}
    pinned = {name for name in names if not name or name.startswith(_PINNED)}
    pinned |= set(filter(COLLECTIVE_RANGE.match, names))
    scores = [event.end - event.start + 3 * _TIER * (event.name in pinned) for event in events]
    gpu = [index for index, event in enumerate(events) if event.role == WORK]
    longest = set(heapq.nlargest(max(1, budget // 8), gpu, key=scores.__getitem__))
    launches: dict[int, int] = {}
    for index in gpu:
        event = events[index]
        if event.name not in pinned:
            scores[index] *= _GPU_WEIGHT
            scores[index] += 3 * _TIER if is_collective(event) else _TIER * (index in longest)
        if event.parent:  # a kernel that is kept keeps its launch
            launches[id(event.parent)] = max(launches.get(id(event.parent), 0), scores[index] + 1)
    if launches:
        for index, event in enumerate(events):
            if event.correlation is not None and id(event) in launches:
                scores[index] = max(scores[index], launches[id(event)])
    return scores


def fold(events: list[KinetoEvent], budget: int) -> tuple[list[KinetoEvent], list[Fold]]:
    """The events to keep, in their order, and folds for the rest.

    Together they number at most `budget`, or one fold for each category if that is more.
    """
    if len(events) <= budget:
        return events, []
    categories = len({event.category for event in events})
    named = min(_MAX_NAMED_FOLDS, max(0, budget - categories) // 8)
    scores = _scores(events, budget)
    ranked = sorted(range(len(events)), key=scores.__getitem__, reverse=True)
    chosen = set(ranked[: max(0, budget - categories - named)])
    folds: dict[tuple[int, str, str], Fold] = {}
    kept = []
    for index, event in enumerate(events):
        if index in chosen:
            kept.append(event)
            continue
        key = (id(event.place), event.category, event.name)
        found = folds.get(key)
        if found is None:
            found = Fold(event.place, event.category, event.name, event.start, event.end)
            folds[key] = found
        found.count += 1
        found.time += event.end - event.start
        if event.end > found.end:
            found.end = event.end
    by_time = sorted(folds.values(), key=lambda found: found.time, reverse=True)
    rest: dict[str, Fold] = {}
    for found in by_time[named:]:
        empty = Fold(found.place, found.category, None, found.start, found.end)
        rest.setdefault(found.category, empty).absorb(found)
    return kept, [*by_time[:named], *rest.values()]
