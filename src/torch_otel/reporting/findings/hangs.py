"""Ranks that have stopped making progress, and the ranks that wait for them."""

import collections
from collections.abc import Iterator

from ... import schema
from ...adapters.calls.ranges import is_waiting_collective
from ...watchdog.collective_calls import Call
from .. import stuck_ranks, words
from ..run import Process, Run
from ..stuck_ranks import Stuck, Verdict
from .common import Finding
from .gpu_health import with_gpu_health

_MOST_PLACES = 4
_RECORDER_IS_OFF = ("2.8.", "2.9.", "2.10.")  # by default
TURN_RECORDER_ON = "This version of torch keeps no record of its collectives unless you set TORCH_FR_BUFFER_SIZE=2000."
_NO_HANG = {
    "compile": "in a compile",
    "checkpoint": "in a checkpoint",
    "profiler": "in a profiler's export",
    "busy": "busy with work of its own",
}


def find_hangs(run: Run) -> Iterator[Finding]:
    for processes in run.attempts.values():
        ranks = stuck_ranks.stuck_ranks(tuple(processes))
        # Gloo may fail at once on a mismatch, and then each rank's last span has its calls.
        failed = [Stuck(p, row) for p in processes if (row := stuck_ranks.failure(p))]
        if calls := stuck_ranks.mismatch(ranks) or stuck_ranks.mismatch(failed):
            yield _mismatch(calls)
            continue
        verdict = stuck_ranks.verdict(ranks, processes)
        culprits, waiting, _ = verdict
        if not (waiting or culprits):  # outside a step, a rank that nobody waits for may be idle
            in_steps = [stuck for stuck in ranks if _is_worth_telling_alone(stuck)]
            if len(in_steps) > 1 or (in_steps and in_steps[0].activity == "unclear"):
                yield _without_culprit(in_steps, processes)
            else:
                culprits = dict.fromkeys(in_steps)
        elif not failed and _may_be_idle(ranks, waiting):
            yield _idle_or_stuck(waiting, list(culprits))
            continue
        elif not culprits and not failed:
            yield _without_culprit([s for s in ranks if s in waiting or s.has_work], processes)
        for stuck, call in culprits.items():
            # A timeout beside a long compile or checkpoint is told of with the job's end.
            has_ended = failed or stuck.process.interrupted
            if not (stuck.activity in _NO_HANG and stuck.activity != "busy" and has_ended):
                yield _hang(stuck, call, verdict)


def _is_worth_telling_alone(stuck: Stuck) -> bool:
    """Ranks that are all busy are evaluating. A lone process that only computes may be in a loop."""
    is_in_a_step = schema.STEP_NUMBER in stuck.row.attributes
    may_loop = stuck.rank is None and stuck.process.is_alive
    return is_in_a_step and (stuck.activity != "busy" or may_loop)


def _may_be_idle(ranks: list[Stuck], waiting: list[Stuck]) -> bool:
    return {s.activity for s in waiting} == {"idle"} and not any(s.has_work for s in ranks)


def _idle_or_stuck(waiting: list[Stuck], awaited: list[Stuck]) -> Finding:
    numbers, seconds = sorted(stuck.rank or 0 for stuck in waiting), waiting[0].seconds
    message = f"{words.ranks(numbers).capitalize()} waited at least {words.duration(seconds)} in {_waits_in(waiting)}"
    message += "".join(f" for rank {stuck.rank}{_where(stuck)}" for stuck in awaited[:1])
    message += ". No step has been taken, so this is either a server before its first request, "
    message += "or a start that is stuck."
    location = awaited[0].location if awaited else None
    details = {"location": location, "waiting_ranks": numbers, "reason": "idle"}
    return Finding("long_running", message, seconds, None, None, details)


def _where(stuck: Stuck) -> str:
    number, location = stuck.row.get(schema.STEP_NUMBER), stuck.row.get(schema.STALL_LOCATION)
    return (f" in step {number}" if number is not None else "") + (
        f", at {location}" if location else ""
    )


def _by_place(ranks: list[Stuck]) -> dict[str, list[int]]:
    """Each rank is told of with its own line. The commonest line comes first."""
    places = collections.defaultdict(list)
    for stuck in ranks:
        if stuck.location:
            places[stuck.location].append(stuck.rank or 0)
    return dict(sorted(places.items(), key=lambda place: -len(place[1])))


def _places(ranks: list[Stuck]) -> str:
    places = _by_place(ranks)
    if [len(numbers) for numbers in places.values()] == [len(ranks)]:
        return f", at {next(iter(places))}"
    shown = [f"{words.ranks(numbers)} at {place}" for place, numbers in places.items()]
    shown[_MOST_PLACES:] = ["..."] if shown[_MOST_PLACES:] else []
    return f" ({'; '.join(shown)})" if shown else ""


def _waits_in(waiting: list[Stuck]) -> str:
    """On NCCL, a rank's last collective need not be the one that holds it up."""
    names = {stuck.calls[0].operation for stuck in waiting if stuck.calls}
    lasts = {stuck.row.get(schema.LAST_COLLECTIVE, "") for stuck in waiting}
    names = names or {last.partition(":")[2] for last in lasts if is_waiting_collective(last)}
    return names.pop() if len(names) == 1 else "collectives"


def _who_waits(verdict: Verdict) -> str:
    _, waiting, evidence = verdict
    who, is_one = words.ranks(stuck.rank for stuck in waiting), len(waiting) == 1
    if not evidence:
        return f"; {who} {'waits' if is_one else 'wait'} for it in {_waits_in(waiting)}{_places(waiting)}"
    because = {
        "stack": "this rank's stack is unlike the others'",
        "count": "this rank has enqueued fewer collectives",
    }
    text = (
        f". {who.capitalize()} {'is' if is_one else 'are'} taken to wait for it{_places(waiting)}"
    )
    return f"{text}: no record of a collective settles that, but {because[evidence]}"


def _hang(stuck: Stuck, call: Call | None, verdict: Verdict) -> Finding:
    who = "The process" if stuck.rank is None else f"Rank {stuck.rank}"
    lasted, kind = f"for at least {words.duration(stuck.seconds)}", "hang"
    is_on_device = stuck.activity == "other" and stuck.row.get(schema.STALL_STREAM) == "busy"
    if stuck.activity in _NO_HANG:
        kind, message = (
            "long_running",
            f"{who} has been {_NO_HANG[stuck.activity]} {lasted}{_where(stuck)}",
        )
    elif call:
        message = (
            f"{who} is stuck{_where(stuck)}, on {call.operation} number {call.number} of group "
        )
        message += f"{call.group}. A peer has finished that, which points to its device or its link"
    elif stuck.activity is None:
        message = f"{who} has no collective in flight, so it is stuck on the host"
    else:
        what = "waited for its DataLoader" if stuck.activity == "input" else "made no progress"
        message = f"{who} has {what} {lasted}{_where(stuck)}"
        message += ", and its device has unfinished work" if is_on_device else ""
    message += _who_waits(verdict) if verdict.waiting else ""
    source = stuck.row.get(schema.STACK_SOURCE, "py-spy")
    message += "." if source == "py-spy" else f". Its stack: {source}."
    details = {
        "location": stuck.location,
        "waiting_ranks": sorted(other.rank or 0 for other in verdict.waiting),
        "ranks_by_location": _by_place([stuck, *verdict.waiting]),
        "step": stuck.row.get(schema.STEP_NUMBER),
        "reason": stuck.activity,
        "stack": stuck.stack,
    }
    finding = Finding(kind, message, stuck.seconds, stuck.rank, None, details)
    when = stuck.row.end
    return with_gpu_health(finding, stuck.process, when, when) if call or is_on_device else finding


def _without_culprit(ranks: list[Stuck], processes: list[Process]) -> Finding:
    numbers, first = sorted(stuck.rank or 0 for stuck in ranks), ranks[0]
    activities = {stuck.activity for stuck in ranks}
    is_pause = len(activities) == 1 and first.activity in _NO_HANG
    doing = _NO_HANG[first.activity or ""] if is_pause else "making no progress"
    if all(stuck.is_waiting for stuck in ranks):
        doing = (
            "waiting for the device"
            if activities == {"device"}
            else f"waiting in {_waits_in(ranks)}"
        )
    steps = {stuck.row.get(schema.STEP_NUMBER) for stuck in ranks} - {None}
    message = f"{words.ranks(numbers).capitalize()} {'is' if len(ranks) == 1 else 'are'} {doing}"
    message += (f" in {words.numbered('step', steps)}" if steps else "") + f"{_places(ranks)}."
    size = max(process.resource.get(schema.WORLD_SIZE, 0) for process in processes)
    missing = sorted(set(range(size)) - {process.rank for process in processes})
    if not is_pause:
        message += " What was recorded does not single out a rank"
        message += f"; there is no record of {words.ranks(missing)}." if missing else "."
    details = {
        "location": None,
        "waiting_ranks": numbers,
        "ranks_by_location": _by_place(ranks),
        "missing_ranks": missing,
        "reason": first.activity,
    }
    seconds = max(stuck.seconds for stuck in ranks)
    has_no_record = not is_pause and not any(schema.IN_FLIGHT in s.row.attributes for s in ranks)
    is_old = (first.process.resource.get(schema.TORCH_VERSION) or "").startswith(_RECORDER_IS_OFF)
    fix = TURN_RECORDER_ON if has_no_record and is_old and size > 1 else None
    return Finding("long_running" if is_pause else "hang", message, seconds, None, fix, details)


def _mismatch(calls: dict[Call, list[Stuck]]) -> Finding:
    """The odd one out is named only if there is a majority against it."""
    ordered = sorted(calls.items(), key=lambda item: len(item[1]))
    (odd, few), (_, many) = ordered[0], ordered[-1]
    phrases = [
        f"{words.ranks(s.rank for s in ranks)} called {call.operation}"
        + (f" on {call.sizes} values" if call.sizes else "")
        + (f" at {place}" if (place := ranks[0].location) else "")
        for call, ranks in ordered[:4]
    ]
    message = (
        f"Collective {odd.number} of group {odd.group} does not match: {', while '.join(phrases)}."
    )
    listed = [
        {"operation": c.operation, "sizes": c.sizes, "ranks": [s.rank for s in r]}
        for c, r in ordered
    ]
    rank = few[0].rank if len(few) == 1 < len(many) and len(ordered) == 2 else None
    seconds = max(stuck.seconds for ranks in calls.values() for stuck in ranks)
    details = {"calls": listed, "location": few[0].location}
    return Finding("collective_mismatch", message, seconds, rank, None, details)
