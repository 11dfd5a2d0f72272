"""The courier's readings of a process's memory, and the growth that they show."""

import itertools
import statistics
from typing import NamedTuple

from .. import schema
from ..watchdog.memory import Reading
from . import caches
from .run import MemoryRecord, Process

HOLDERS = ("job", "workers", "device")
_PARTS, _LEAST_STEPS = 4, 20
_LEAST_GROWTH, _LEAST_SHARE = 100 << 20, 0.1
_WARM_UP = 0.1  # of the steps, in which allocators and caches fill


class Growth(NamedTuple):
    """Sizes are in bytes."""

    holder: str
    per_step: float
    first: int
    last: int
    steps: int  # that had begun at the last reading


def records_of(process: Process) -> list[MemoryRecord]:
    return [record for _, record in sorted(process.memory.items())]


@caches.remember(16)
def readings_of(process: Process) -> list[Reading]:
    numbers = itertools.chain.from_iterable(record.readings for record in records_of(process))
    return list(map(Reading._make, zip(*[numbers] * len(Reading._fields), strict=False)))


def growth_of(process: Process, holder: str) -> Growth | None:
    """Memory rises and falls within a step, so the lowest reading of each part of the run counts.

    Every part must add about as much. Growth that comes at once, or levels off, is not steady.
    """
    sizes = [(reading.steps, getattr(reading, holder) << 10) for reading in readings_of(process)]
    sizes = [(steps, size) for steps, size in sizes if steps > 1 and size]
    if not sizes or (last := sizes[-1][0]) < _LEAST_STEPS:
        return None
    # A job that ends in order frees its memory while its last step is still the latest.
    ended = next(index for index, (steps, _) in enumerate(sizes) if steps == last)
    sizes = [pair for pair in sizes[: ended + 1] if pair[0] >= _WARM_UP * last]
    start = sizes[0][0]
    parts = itertools.groupby(sizes, lambda pair: (pair[0] - start) * _PARTS // (last + 1 - start))
    lows = [min(part, key=lambda pair: pair[1]) for _, part in parts]
    if len(lows) < _PARTS or len({steps for steps, _ in lows}) < _PARTS:
        return None
    slopes = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(lows)]
    slope = statistics.median(slopes)
    first = max(0, round(lows[0][1] - slope * lows[0][0]))
    is_large = slope * last >= max(_LEAST_GROWTH, _LEAST_SHARE * first)
    return (
        Growth(holder, slope, first, sizes[-1][1], last)
        if is_large and min(slopes) > 0.4 * slope
        else None
    )


def growths_of(process: Process) -> list[Growth]:
    return list(filter(None, (growth_of(process, holder) for holder in HOLDERS)))


def room_of(process: Process, holder: str) -> tuple[int, int] | None:
    """The limit, and the bytes that were left of it when they were last read."""
    if holder == "device":
        capacity, readings = process.resource.get(schema.GPU_CAPACITY), readings_of(process)
        return (capacity, capacity - (max(r.device for r in readings) << 10)) if capacity else None
    rooms = [(r.limit, r.left) for r in records_of(process) if r.limit and r.left is not None]
    return min(rooms[-3:], key=lambda room: room[1], default=None)


def kills_at_the_end(process: Process) -> int:
    """The kernel's kills for memory, in the process's cgroup, in its last seconds."""
    records = records_of(process)
    return sum(record.kills for record in records if record.time > records[-1].time - 30 * 10**9)
