"""Where the lines of the page's memory chart go."""

from typing import Any

from . import memory_use, words
from .run import Run

_TOP, _BOTTOM, _MOST_POINTS = 10, 150, 900


def build(run: Run, left: int, width: int) -> dict[str, Any] | None:
    """The chart shows the process that held the most memory in its last readings."""
    measured = [process for process in run.processes if len(memory_use.readings_of(process)) > 1]
    if not measured:
        return None
    process = max(
        measured, key=lambda p: max(reading.job for reading in memory_use.readings_of(p)[-5:])
    )
    readings = memory_use.readings_of(process)
    start = readings[0].milliseconds
    length = readings[-1].milliseconds - start or 1
    highest = (
        max(getattr(reading, holder) for reading in readings for holder in memory_use.HOLDERS) << 10
    )
    room = memory_use.room_of(process, "job")
    limit = room[0] if room and room[0] < 2 * highest else None
    top = max(highest, limit or 0, 1)

    def y(size: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * size / top

    shown = [*readings[:: len(readings) // _MOST_POINTS + 1], readings[-1]]
    lines = {
        holder: [
            (left + width * (r.milliseconds - start) / length, y(getattr(r, holder) << 10))
            for r in shown
        ]
        for holder in memory_use.HOLDERS
        if any(getattr(reading, holder) for reading in readings)
    }
    return {
        "rank": process.rank,
        "lines": lines,
        "grid": {words.size(top * share): y(top * share) for share in (0, 0.5, 1)},
        "limit": limit and y(limit),
        "seconds": length / 1000,
    }
