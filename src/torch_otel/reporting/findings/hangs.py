"""Ranks that have stopped making progress, and the ranks that wait for them."""

from collections.abc import Iterator

from ... import schema
from .. import stuck_ranks, words
from ..run import Process, Run
from ..stuck_ranks import Call, Stuck
from .common import Finding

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
        waiting = [stuck for stuck in ranks if stuck.is_waiting]
        culprits = stuck_ranks.culprits(ranks)
        if not waiting:  # outside a step, a rank that nobody waits for may just be idle
            in_steps = [stuck for stuck in ranks if _is_worth_telling_alone(stuck)]
            if len(in_steps) > 1:
                yield _without_culprit(in_steps, processes)
            culprits = dict.fromkeys(in_steps) if len(in_steps) == 1 else {}
        elif not failed and _may_be_idle(ranks, waiting):
            yield _idle_or_stuck(waiting, list(culprits))
            continue
        elif not culprits and not failed:
            yield _without_culprit(waiting, processes)
        for stuck, call in culprits.items():
            # A timeout beside a long compile or checkpoint is told of with the job's end.
            has_ended = failed or stuck.process.interrupted
            if not (stuck.activity in _NO_HANG and stuck.activity != "busy" and has_ended):
                yield _hang(stuck, call, [other for other in waiting if other not in culprits])


def _is_worth_telling_alone(stuck: Stuck) -> bool:
    """Ranks that are all busy are evaluating. A lone process that only computes may be in a loop."""
    is_in_a_step = schema.STEP_NUMBER in stuck.row.attributes
    may_loop = stuck.rank is None and stuck.process.is_alive
    return is_in_a_step and (stuck.activity != "busy" or may_loop)


def _may_be_idle(ranks: list[Stuck], waiting: list[Stuck]) -> bool:
    return all(s.activity == "idle" for s in waiting) and not any(s.has_work for s in ranks)


def _idle_or_stuck(waiting: list[Stuck], awaited: list[Stuck]) -> Finding:
    numbers, seconds = sorted(stuck.rank or 0 for stuck in waiting), waiting[0].seconds
    message = f"{words.ranks(numbers).capitalize()} waited at least {words.duration(seconds)} in {_waits_in(waiting)}"
    message += "".join(f" for rank {stuck.rank}{_where(stuck)}" for stuck in awaited[:1])
    message += ". No step has been taken, so this is either a server before its first request, "
    message += "or a start that is stuck."
    location = awaited[0].row.get(schema.STALL_LOCATION) if awaited else None
    details = {"location": location, "waiting_ranks": numbers, "reason": "idle"}
    return Finding("long_running", message, seconds, None, None, details)


def _where(stuck: Stuck) -> str:
    number, location = stuck.row.get(schema.STEP_NUMBER), stuck.row.get(schema.STALL_LOCATION)
    return (f" in step {number}" if number is not None else "") + (
        f", at {location}" if location else ""
    )


def _waits_in(waiting: list[Stuck]) -> str:
    names = {
        s.calls[0].operation if s.calls else s.row.get(schema.LAST_COLLECTIVE, "") for s in waiting
    }
    name = names.pop().rpartition(":")[2] if len(names) == 1 else ""
    return name or "collectives"


def _hang(stuck: Stuck, call: Call | None, waiting: list[Stuck]) -> Finding:
    who = "The process" if stuck.rank is None else f"Rank {stuck.rank}"
    lasted, kind = f"for at least {words.duration(stuck.seconds)}", "hang"
    if stuck.activity in _NO_HANG:
        kind, message = (
            "long_running",
            f"{who} has been {_NO_HANG[stuck.activity]} {lasted}{_where(stuck)}",
        )
    elif call:
        message = f"{who} is stuck on {call.operation} number {call.number} of group {call.group}, "
        message += (
            f"which a peer has finished; that points to its device or its link{_where(stuck)}"
        )
    elif stuck.activity is None:
        message = f"{who} has no collective in flight, so it is stuck on the host"
    else:
        what = "waited for its DataLoader" if stuck.activity == "input" else "made no progress"
        message = f"{who} has {what} {lasted}{_where(stuck)}"
    ranks = sorted(other.rank or 0 for other in waiting)
    if ranks:
        message += f"; {words.ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} for it in {_waits_in(waiting)}"
    source = stuck.row.get(schema.STACK_SOURCE, "py-spy")
    message += "." if source == "py-spy" else f". Its stack: {source}."
    details = {
        "location": stuck.row.get(schema.STALL_LOCATION),
        "waiting_ranks": ranks,
        "step": stuck.row.get(schema.STEP_NUMBER),
        "reason": stuck.activity,
        "stack": stuck.row.get(schema.STACK),
    }
    return Finding(kind, message, stuck.seconds, stuck.rank, None, details)


def _without_culprit(ranks: list[Stuck], processes: list[Process]) -> Finding:
    numbers, first = sorted(stuck.rank or 0 for stuck in ranks), ranks[0]
    is_pause = (
        all(stuck.activity == first.activity for stuck in ranks) and first.activity in _NO_HANG
    )
    doing = f"waiting in {_waits_in(ranks)}" if first.is_waiting else "making no progress"
    doing = _NO_HANG[first.activity or ""] if is_pause else doing
    message = f"{words.ranks(numbers).capitalize()} {'is' if len(ranks) == 1 else 'are'} {doing}{_where(first)}."
    size = max(process.resource.get(schema.WORLD_SIZE, 0) for process in processes)
    missing = sorted(set(range(size)) - {process.rank for process in processes})
    if not is_pause:
        message += " What was recorded does not single out a rank"
        message += f"; there is no record of {words.ranks(missing)}." if missing else "."
    details = {
        "location": None,
        "waiting_ranks": numbers,
        "missing_ranks": missing,
        "reason": first.activity,
    }
    seconds = max(stuck.seconds for stuck in ranks)
    return Finding("long_running" if is_pause else "hang", message, seconds, None, None, details)


def _mismatch(calls: dict[Call, list[Stuck]]) -> Finding:
    """The odd one out is named only if there is a majority against it."""
    ordered = sorted(calls.items(), key=lambda item: len(item[1]))
    (odd, few), (_, many) = ordered[0], ordered[-1]
    phrases = [
        f"{words.ranks(s.rank for s in ranks)} called {call.operation}"
        + (f" on {call.sizes} values" if call.sizes else "")
        + (f" at {place}" if (place := ranks[0].row.get(schema.STALL_LOCATION)) else "")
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
    details = {"calls": listed, "location": few[0].row.get(schema.STALL_LOCATION)}
    return Finding("collective_mismatch", message, seconds, rank, None, details)
