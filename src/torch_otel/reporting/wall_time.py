"""The run's wall time by category. Each rank's own clock measures its share, and ranks are averaged."""

import collections
import itertools
from typing import NamedTuple

from .. import schema
from . import caches, summary
from .run import Process, Run, StepKey, StepTime, Times

CATEGORIES = (*Times._fields, "work", "startup", "restart", "unknown")
Seconds = dict[str, float]


class Redone(NamedTuple):
    """The steps of one attempt that the next had to take again."""

    first: StepKey
    steps: int
    known_from: str  # "numbers", "checkpoint", or "" if neither was seen


@caches.remember()
def redone(run: Run) -> dict[int, Redone]:
    """By attempt. Step numbers tell if the next attempt's go on; else the last checkpoint does."""
    found = {}
    for (attempt, earlier), (_, later) in itertools.pairwise(run.attempts.items()):
        failed = {key for process in earlier for key in process.failed_steps}
        keys = sorted({key for process in earlier for key in process.steps} - failed)
        if not keys:
            continue
        resumed = min(
            (next(iter(p.steps)).number for p in later if p.steps), default=keys[0].number
        )
        steps = (item for process in earlier for item in process.steps.items())
        saves = [
            k for k, s in steps if (s.times.checkpoint or s.before.checkpoint) and k not in failed
        ]
        if resumed > keys[0].number:
            first, known_from = keys[-1]._replace(number=resumed), "numbers"
        else:
            first, known_from = max(saves, default=keys[0]), "checkpoint" if saves else ""
        found[attempt] = Redone(first, max(0, keys[-1].number - first.number + 1), known_from)
    return found


def _of_steps(steps: list[StepTime]) -> Seconds:
    columns = zip(*(step.times for step in steps), strict=True)
    seconds = dict(zip(Times._fields, map(sum, columns), strict=False))
    return seconds | {"work": sum(step.seconds for step in steps) - sum(seconds.values())}


def _counted(process: Process, metric: str) -> Seconds:
    seconds: Seconds = collections.defaultdict(float)
    for labels, total in process.totals_of(metric):
        category = labels.get("category", "")
        seconds[category if category in CATEGORIES else "work"] += total.value
    return seconds


def _in_steps(process: Process) -> Seconds:
    """Counters have every step, but a live run's are up to a minute old."""
    listed = _of_steps(list(process.steps.values()))
    counted = _counted(process, schema.STEP_SECONDS.name)
    if not process.steps and not counted:  # a server that marks no steps
        return {"work": sum(total.value for _, total in process.totals_of(schema.REGION_TIME.name))}
    if not counted:  # spans alone were exported, or an earlier release wrote the run
        whole = sum(total.value for _, total in process.totals_of(schema.STEP_DURATION.name))
        rows = process.rows[schema.COMPILE]
        listed["work"] += max(0.0, whole - sum(listed.values()))
        compiles = sum(row.seconds for row in rows if schema.STEP_NUMBER in row.attributes)
        moved = 0.0 if listed.get("compile") else min(compiles, listed["work"])
        return listed | {
            "compile": listed.get("compile", 0) + moved,
            "work": listed["work"] - moved,
        }
    return counted if sum(counted.values()) >= sum(listed.values()) * 0.999 else listed


def _fitted(parts: Seconds, nanoseconds: int, rest: str) -> Seconds:
    """Parts that sum to a stretch of time. Requests that run side by side are scaled down to it."""
    whole, total = max(0.0, nanoseconds / 1e9), sum(parts.values())
    scale = whole / total if total > whole else 1.0
    fitted = {name: seconds * scale for name, seconds in parts.items()}
    return fitted | {rest: fitted.get(rest, 0.0) + max(0.0, whole - total)}


def _compiling(process: Process, start: int, end: int) -> float:
    """Seconds of the compiles in a stretch that are in no step that ended."""
    rows = process.rows[schema.COMPILE]
    loose = (row for row in rows if process.step_key(row) not in process.steps)
    return sum(max(0, min(row.end, end) - max(row.start, start)) for row in loose) / 1e9


def _first_seen(process: Process) -> int:
    starts = [rows[0].start for rows in process.rows.values() if rows]
    starts += [step.start for step in itertools.islice(process.steps.values(), 1)]
    return min(starts + [row.start for row in process.interrupted], default=process.last_seen)


def _of_rank(attempts: list[Process], lost: dict[int, Redone]) -> Seconds:
    parts: list[Seconds] = []
    reached = _first_seen(attempts[0])
    for process in attempts:
        steps = list(process.steps.values())
        began = max(reached, steps[0].start if steps else _first_seen(process))
        if process is attempts[0]:
            rest = "startup" if process.rows[schema.STARTUP] else "unknown"
            parts.append(
                _fitted({"compile": _compiling(process, reached, began)}, began - reached, rest)
            )
        else:
            parts.append({"restart": (began - reached) / 1e9})
        seconds = collections.defaultdict(float, _in_steps(process))
        reached = max(began, process.last_seen, *(step.end for step in steps[-1:]))
        if process is not attempts[-1]:
            first = lost[process.attempt].first if process.attempt in lost else StepKey(0, 0, 0)
            again = [step for key, step in process.steps.items() if key >= first]
            reached = max(began, again[0].start if again else steps[-1].end if steps else began)
            for name, time in _of_steps(again).items():
                seconds[name] = max(0.0, seconds[name] - time)
        for name, time in _counted(process, schema.BETWEEN_STEPS.name).items():
            seconds[name] += 0.0 if name in ("compile", "unknown") else time
        elsewhere = _compiling(process, began, reached)
        seconds["compile"] += elsewhere
        seconds["compile_wait"] = max(0.0, seconds["compile_wait"] - elsewhere)  # the same seconds
        parts.append(_fitted(seconds, reached - began, "unknown"))
    return {name: sum(part.get(name, 0.0) for part in parts) for name in CATEGORIES}


def _covered(processes: list[Process]) -> float:
    """The seconds in which at least one of these was running."""
    total = reached = 0
    for start, end in sorted((_first_seen(process), process.last_seen) for process in processes):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total / 1e9


def _of_processes(processes: list[Process], lost: dict[int, Redone]) -> Seconds:
    """Jobs that follow each other add up. Those that run side by side are scaled down to the clock."""
    ordered = sorted(processes, key=lambda p: (p.attempt, summary.step_count(p)))
    attempts = list({process.attempt: process for process in ordered}.values())
    seconds = _of_rank(attempts, lost)
    others = [p for p in ordered if p not in attempts and (p.steps or p.rows[schema.COMPILE])]
    if not others:
        return seconds
    each = [seconds, *(_of_rank([process], {}) for process in others)]
    total = {name: sum(part[name] for part in each) for name in CATEGORIES}
    whole = max(_covered(attempts + others), sum(seconds.values()))
    scale = min(1.0, whole / (sum(total.values()) or 1.0))
    return {name: time * scale for name, time in total.items()}


@caches.remember()
def by_category(run: Run) -> Seconds:
    each = [_of_processes(processes, redone(run)) for processes in summary.by_rank(run).values()]
    return {name: sum(rank[name] for rank in each) / len(each) for name in CATEGORIES}
