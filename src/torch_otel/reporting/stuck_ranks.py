"""Who waits for whom, from the courier's records of a live job or from flight recorder dumps."""

import collections
from typing import NamedTuple

from .. import schema
from ..adapters.calls.ranges import is_waiting_collective
from ..watchdog import collective_calls
from ..watchdog.collective_calls import Call
from . import caches
from .run import Process, Row

_RECOVERED_FOR = 2 * 10**9
_EXPLAINED = ("compile", "checkpoint", "profiler", "input", "busy")
_SAME_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


class Stuck:
    """A rank that makes no progress, or that made none before the job ended."""

    def __init__(self, process: Process, row: Row) -> None:
        self.process, self.rank, self.row = process, process.rank, row
        self.activity: str | None = row.get(schema.STALL_ACTIVITY)
        self.seconds: float = row.get(schema.STALLED_FOR, 0.0)
        self.location: str | None = row.get(schema.STALL_LOCATION)
        self.stack: str | None = row.get(schema.STACK)
        self.calls = collective_calls.in_flight(row.attributes)
        self.passed = collective_calls.passed(row.attributes)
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
        return bool(self.calls) or self.activity in ("collective", "device", "idle")

    @property
    def is_known_not_to_wait(self) -> bool:
        """The tap sees a wait on gloo or MPI. On NCCL it takes the flight recorder, or an idle stream."""
        has_evidence = (
            is_waiting_collective(self.row.get(schema.LAST_COLLECTIVE, ""))
            or schema.IN_FLIGHT in self.row.attributes
            or self.row.get(schema.STALL_STREAM) == "idle"
            or self.activity in _EXPLAINED
        )
        return has_evidence and not self.is_waiting and self.activity != "unclear"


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


@caches.remember(8)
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
    is_long = any(stuck.activity is None or stuck.seconds >= schema.LEAST_HANG for stuck in found)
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


class Verdict(NamedTuple):
    """Who holds up whom. A culprit that is stuck on a call which a peer has finished has that call."""

    culprits: dict[Stuck, Call | None]
    waiting: list[Stuck]
    evidence: str = ""  # `stack` or `count`, if the records of collectives did not settle it


def verdict(ranks: list[Stuck], processes: list[Process]) -> Verdict:
    """The alert TorchRankHangs reasons in the same way."""
    found = Verdict(_by_collectives(ranks), [])
    unsure = [s for s in ranks if not s.is_waiting and s.activity not in _EXPLAINED]
    if not found.culprits and any(s.has_work or s.is_waiting for s in ranks):
        explained = [stuck for stuck in ranks if stuck.activity in _EXPLAINED]
        size = max(process.resource.get(schema.WORLD_SIZE, 0) for process in processes)
        if explained and any(stuck.activity == "unclear" for stuck in unsure):
            found = Verdict(dict.fromkeys(explained), [], "stack")
        elif not explained and 1 < size <= len(ranks):
            found = _by_stacks(ranks, unsure)
    others = [stuck for stuck in ranks if stuck not in found.culprits]
    places = {stuck.stack for stuck in others if stuck.is_waiting} - {None}
    waiting = [s for s in others if s.is_waiting or s.stack in places or found.evidence]
    return found._replace(waiting=waiting)


def _by_collectives(ranks: list[Stuck]) -> dict[Stuck, Call | None]:
    """Ranks with nothing in flight while peers wait, and ranks stuck on a call that a peer passed."""
    waiting = [stuck for stuck in ranks if stuck.is_waiting]
    places = {stuck.stack for stuck in waiting} - {None}
    awaited: set[int | None] = set()
    passed: dict[str, int] = collections.defaultdict(int)
    for stuck in waiting:
        known = [stuck.groups.get(call.group) for call in stuck.calls] or [None]
        awaited.update(*(members or [None] for members in known))
    for stuck in ranks:
        for group, number in stuck.passed.items():
            passed[group] = max(passed[group], number)
    found: dict[Stuck, Call | None] = {}
    for stuck in ranks:
        call = collective_calls.awaited_by_all(stuck.calls)
        if (
            stuck.is_known_not_to_wait
            and stuck.stack not in places
            and awaited & {None, stuck.rank}
        ):
            found[stuck] = None
        elif call and (call.number or 0) <= passed[call.group]:
            found[stuck] = call
    return found


def _by_stacks(ranks: list[Stuck], unsure: list[Stuck]) -> Verdict:
    """Ranks that wait do so in the same place, so the one rank that is elsewhere holds them up.

    Of two ranks, each is elsewhere. Then it is the one that has not enqueued the other's collective.
    """

    def place(stuck: Stuck) -> tuple[object, ...]:
        return stuck.process.resource.get(schema.STAGE), stuck.stack or stuck.rank

    sharing = collections.Counter(map(place, ranks))
    odd = [stuck for stuck in unsure if sharing[place(stuck)] == 1 and stuck.activity]
    if len(odd) == 1 and odd[0].stack:
        return Verdict({odd[0]: None}, [], "stack")
    counts = {
        stuck.row.get(schema.COLLECTIVE_COUNT, 0): stuck
        for stuck in odd
        if (last := stuck.row.get(schema.LAST_COLLECTIVE))
        and not collective_calls.is_point_to_point(last)
    }
    if len(counts) == len(ranks) == 2:
        return Verdict({counts[min(counts)]: None}, [], "count")
    return Verdict({}, [])
