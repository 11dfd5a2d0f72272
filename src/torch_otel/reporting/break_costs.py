"""The time that runs outside graphs because of each graph break, from stack samples."""

import collections
import itertools

from .. import schema
from .._torch.frames import split_resume_name
from ..core.stack_text import Frame
from .run import Process, Row, Run
from .step_series import MOST_LOOKED_INTO, series_of


def _name(function: str) -> str:
    """The function's name without its class, or the place that tells it from a namesake."""
    return split_resume_name(function.partition(" (")[0].rpartition(".")[2])[0]


def _breaks_around(frame: Frame, compiles: list[Row]) -> list[str]:
    """The breaks in this frame's function, whose rest after each break is compiled by itself."""
    own = [
        row
        for row in compiles
        if row.get(schema.FILE) == frame.file
        and _name(row.function) == _name(frame.function)
        and row.get(schema.LINE, 0) <= frame.line
    ]
    nearest = max(own, key=lambda row: row.get(schema.LINE, 0), default=None)
    alike = (row for row in own if nearest and row.function == nearest.function)
    return list(dict.fromkeys(place for row in alike for place in row.get(schema.BREAK_PLACES)))


def _of_process(process: Process) -> dict[str, float]:
    compiles = [row for row in process.rows[schema.COMPILE] if row.get(schema.BREAK_PLACES)]
    costs: dict[str, float] = collections.defaultdict(float)
    for thread in process.samples.keys() - {schema.WORKER} if compiles else ():
        timeline = series_of(process).timeline(thread)
        for site, seconds in timeline.profile([(0, timeline.end)]).items():
            found = (_breaks_around(frame, compiles) for frame in reversed(site.uncompiled))
            places = next(filter(None, found), [])
            for place in places:  # the breaks of one function share its time
                costs[place] += seconds / len(places)
    return costs


def by_place(run: Run) -> dict[str, float] | None:
    """Seconds by `file:line`, on the rank that paid most. None if the run has no samples."""
    sampled = (process for process in run.processes if process.samples)
    found = list(map(_of_process, itertools.islice(sampled, MOST_LOOKED_INTO)))
    if not found:
        return None
    places = {place for costs in found for place in costs}
    return {place: max(costs.get(place, 0.0) for costs in found) for place in places}
