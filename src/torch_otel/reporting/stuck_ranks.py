"""Who waits for whom, from the courier's records of a live job or from flight recorder dumps."""

import collections
import functools
import re
from typing import NamedTuple

from .. import schema
from ..adapters.calls.ranges import is_waiting_collective
from .run import Process, Row

_LEAST_HANG = 5.0  # seconds
_RECOVERED_FOR = 2 * 10**9
_CALL = re.compile(r"(.*)#(\d*) (\S*) \[(.*)\]")
_SAME_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


class Call(NamedTuple):
    """A collective in flight. A send or a receive has no number."""

    group: str
    number: int | None
    operation: str
    sizes: str


class Stuck:
    """A rank that makes no progress, or that made none before the job ended."""

    def __init__(self, process: Process, row: Row) -> None:
        self.process, self.rank, self.row = process, process.rank, row
        self.activity: str | None = row.get(schema.STALL_ACTIVITY)
        self.seconds: float = row.get(schema.STALLED_FOR, 0.0)
        found = filter(None, map(_CALL.fullmatch, row.get(schema.IN_FLIGHT, ())))
        self.calls = [Call(m[1], int(m[2]) if m[2] else None, m[3], m[4]) for m in found]
        passed = (text.rpartition("#") for text in row.get(schema.PASSED, ()))
        self.passed = {group: int(number) for group, _, number in passed}
        groups = (text.rpartition("=") for text in row.get(schema.GROUPS, ()))
        self.groups = {group: set(map(int, ranks.split(","))) for group, _, ranks in groups}

    @property
    def has_work(self) -> bool:
        is_in_a_step = schema.STEP_NUMBER in self.row.attributes
        return self.activity == "input" or (is_in_a_step and self.activity != "busy")

    @property
    def is_waiting(self) -> bool:
        if self.activity in ("compile", "input", "busy"):
            return False
        innermost = self.row.get(schema.STACK, "").rpartition("\n")[2]
        return (
            bool(self.calls)
            or self.activity in ("collective", "idle")
            or "/torch/distributed/distributed_c10d.py" in innermost
        )

    @property
    def is_known_not_to_wait(self) -> bool:
        """Without the flight recorder, only the tap sees a wait, and only on gloo or MPI."""
        sees_waits = is_waiting_collective(self.row.get(schema.LAST_COLLECTIVE, ""))
        is_busy = self.activity not in (None, "other")
        return not self.is_waiting and (
            schema.IN_FLIGHT in self.row.attributes or sees_waits or is_busy
        )


def failure(process: Process) -> Row | None:
    """The span with the exception that ended the process."""
    goes_on = process.is_alive or bool(process.rows[schema.EXIT])
    last = None if goes_on else next(reversed(process.steps), None)
    steps = process.rows[schema.STEP]
    failed = [row for row in steps if row.error is not None and process.step_key(row) == last]
    own = [row for row in failed if not row.get(schema.INTERRUPTED)]
    crashes = [row for row in process.rows[schema.CRASH] if row.error is not None]
    if own and crashes and crashes[-1].error == own[-1].error:
        return own[-1]._replace(attributes=crashes[-1].attributes | own[-1].attributes)
    return (crashes or own or [None])[-1]  # type: ignore[list-item]


def _last_stall(process: Process) -> Row | None:
    """None if the process got past it. One that ended in an exception or a death did not."""
    told = [row for row in process.stalls if row.get(schema.STALL_ACTIVITY) != "over"]
    if not told:
        return None
    last, failed = told[-1], failure(process)
    later = [step for step in process.steps.values() if step.end > last.start]
    if len(later) > (failed is not None and failed.name != schema.CRASH):
        return None
    # Progress that comes with the exception, as a clean-up makes, is no recovery.
    over = next((row for row in process.stalls if row.start > last.start), None)
    if failed and not (over and failed.end - over.start > _RECOVERED_FOR):
        return last._replace(attributes=failed.attributes | last.attributes)
    if any(row.id == last.id for row in process.interrupted) or process.stalls[-1] is last:
        return last
    return None


@functools.lru_cache(maxsize=8)
def stuck_ranks(processes: tuple[Process, ...]) -> list[Stuck]:
    """Of one attempt. Empty unless some rank has been stuck for long enough to call it a hang."""
    found = []
    for process in processes:
        if row := next(iter(process.rows[schema.FLIGHT_RECORD]), None) or _last_stall(process):
            found.append(Stuck(process, row))
    # Ranks that wait to be given work say nothing of a hang, unless another is stuck at its own.
    # Before the first request, nothing shows that this is a server, so then they are told of.
    is_serving = any(process.steps for process in processes) and not any(map(failure, processes))
    if is_serving and not any(stuck.has_work for stuck in found):
        found = [stuck for stuck in found if stuck.activity != "idle"]
    is_long = any(stuck.activity is None or stuck.seconds >= _LEAST_HANG for stuck in found)
    return found if is_long else []


def mismatch(ranks: list[Stuck]) -> dict[Call, list[Stuck]]:
    """Different calls that have one number in one group; empty if there are none."""
    calls: dict[tuple[str, int | None], dict[Call, list[Stuck]]] = collections.defaultdict(dict)
    for stuck in ranks:
        for call in stuck.calls:
            if call.number is not None:
                call = call if call.operation in _SAME_SIZES else call._replace(sizes="")
                calls[call.group, call.number].setdefault(call, []).append(stuck)
    return next((found for found in calls.values() if len(found) > 1), {})


def culprits(ranks: list[Stuck]) -> dict[Stuck, Call | None]:
    """Ranks with nothing in flight while peers wait, and ranks stuck on a call that a peer passed."""
    waiting = [stuck for stuck in ranks if stuck.is_waiting]
    awaited: set[int | None] = set()
    passed: dict[str, int] = collections.defaultdict(int)
    for stuck in waiting:
        known = [stuck.groups.get(call.group) for call in stuck.calls] or [None]
        awaited.update(*(members or [None] for members in known))
    for stuck in ranks:
        for group, number in stuck.passed.items():
            passed[group] = max(passed[group], number)
    counts = [stuck.row.get(schema.COLLECTIVE_COUNT, 0) for stuck in waiting]
    found: dict[Stuck, Call | None] = {}
    for stuck in ranks:
        is_behind = stuck.row.get(schema.COLLECTIVE_COUNT, 0) < min(counts, default=0)
        is_idle = stuck.is_known_not_to_wait or (is_behind and not stuck.is_waiting)
        if is_idle and awaited & {None, stuck.rank}:
            found[stuck] = None
        elif (
            stuck.calls
            and (oldest := stuck.calls[0]).number
            and oldest.number <= passed[oldest.group]
        ):
            found[stuck] = oldest
    return found
