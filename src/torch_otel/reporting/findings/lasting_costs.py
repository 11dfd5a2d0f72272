"""Time that is lost in most steps: from the first one on, or since the job became slower."""

from collections.abc import Iterator

from ..._torch.stack_marks import ANOMALY_MODE
from ...watchdog.samples import profiles
from .. import input_waits, lines, words
from ..run import Run
from ..slowdowns import Slowdown, distinct_slowdowns, slowdowns
from ..steady_costs import SteadyCost, steady_costs
from ..step_series import looked_into, seconds_of
from .common import Finding
from .fixes import NO_ANOMALY_MODE, TIME_THE_DEVICE, fix_for

_SPENT_ON = {
    "input": "waiting for the DataLoader",
    "gc": "Python's garbage collector",
    "checkpoint": "checkpoints",
    "collective": "waiting in collectives",
    "python": "your own code and what it calls",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "code outside forward, backward and the optimizer",
}
_LEAST_SHARE_OF_ANOMALY_MODE = 0.02
_LARGE_SHARE = 0.25  # a cost that would be this large without a slowdown is told as a steady one
_LEAST_SHARE_ON_THE_HOST = 0.25  # where it is not known how much of it the device hides


def find_lasting_costs(run: Run) -> Iterator[Finding]:
    told = distinct_slowdowns(run)
    for costs in steady_costs(run):
        cost = costs[0]
        slowdown = slowdowns(run).get(cost.series.process)
        if slowdown and _has_one_cause(slowdown, cost):
            rest = cost.seconds - slowdown.seconds
            if rest < min(slowdown.seconds, _LARGE_SHARE * cost.seconds / cost.share):
                continue
            told = [other for other in told if other is not slowdown]
        if not cost.series.process.may_run_ahead:
            yield _steady_cost(run, costs)
        elif cost.share >= _LEAST_SHARE_ON_THE_HOST:
            yield _on_the_host(cost)
    yield from map(_slowdown, told)


def find_anomaly_mode(run: Run) -> Iterator[Finding]:
    """A stack shows what the mode costs in the forward pass, but not its checks in the backward one."""
    for series in looked_into(run)[:1]:
        noting = profiles.only(series.profile(series.warm), lambda site: site.call == ANOMALY_MODE)
        if (seconds := profiles.total(noting)) > _LEAST_SHARE_OF_ANOMALY_MODE * seconds_of(
            series.warm
        ):
            share = seconds / seconds_of(series.warm)
            message = f"Autograd's anomaly detection is on. It takes {share:.0%} of the steps' time to note a stack "
            message += "for each operator, and more to check each gradient."
            yield Finding("anomaly_mode", message, seconds, fix=NO_ANOMALY_MODE, needs_floor=True)


def _has_one_cause(slowdown: Slowdown, cost: SteadyCost) -> bool:
    return slowdown.reason == cost.reason or bool(cost.cause and cost.cause.is_like(slowdown.cause))


def _about_input(cost: SteadyCost) -> tuple[str, str, str]:
    """A sentence, the name of the cause, and its fix."""
    workers = input_waits.worker_count(cost.series)
    where = f" {lines.where(cost.site)}" if cost.site else ""
    if cost.worker_starts:
        text = f"Its workers were started again {words.count(cost.worker_starts, 'time')}, and most of the wait is "
        text += f"for their first batch{f', which they prepare{where}' if where else ''}."
        return text, "worker_start", input_waits.KEEP_WORKERS
    if not workers:
        text = f"It has no workers, so the loop itself prepares each batch{f', mostly{where}' if where else ''}."
        return text, "no_workers", input_waits.more_workers(cost.series)
    who, whose = ("Its one worker", "its") if workers == 1 else (f"Its {workers} workers", "their")
    text = f"{who} cannot keep up{f'; most of {whose} time is spent{where}' if where else ''}."
    return text, "too_few_workers", input_waits.more_workers(cost.series)


def _what_is_spent(cost: SteadyCost) -> tuple[str, str | None, dict[str, object]]:
    each = words.duration(cost.seconds / cost.steps)
    message = f"{min(cost.share, 1):.0%} of the steps' time ({each} a step) goes to {_SPENT_ON[cost.reason]}"
    details = lines.details(cost.site) | {"reason": cost.reason, "share": cost.share}
    if cost.reason == "input":
        text, details["cause"], fix = _about_input(cost)
        return f"{message}. {text}", fix, details
    if cost.site:
        is_set_off = cost.reason == "gc" and not cost.site.collects_garbage
        message += f", {'probably set off ' * is_set_off}{lines.where(cost.site)}"
    return f"{message}.", fix_for(cost.reason, cost.site), details


def _steady_cost(run: Run, costs: list[SteadyCost]) -> Finding:
    """Only some ranks of a large job are looked into, so the message names the one that paid most."""
    cost, (message, fix, details) = costs[0], _what_is_spent(costs[0])
    rank = cost.series.process.rank
    if run.rank_count > 1:
        others = [
            other.series.process.rank for other in costs[1:] if other.series.process.rank != rank
        ]
        message = f"On rank {rank}: {message}" + (
            f" The same holds on {words.ranks(others)}." if others else ""
        )
        rank = None if others else rank
    return Finding("steady_cost", message, cost.seconds, rank, fix, details, needs_floor=True)


def _on_the_host(cost: SteadyCost) -> Finding:
    message, _, details = _what_is_spent(cost)
    message = f"On the host, {message} That is lost only while the device has no work, which was not measured."
    return Finding("host_time", message, fix=TIME_THE_DEVICE, details=details)


def _slowdown(found: Slowdown) -> Finding:
    first, last = found.first.number, found.last.number
    before, after = words.duration(found.before), words.duration(found.after)
    if found.is_gradual:
        message = (
            f"Step time grows steadily from step {first} to step {last}: from {before} to {after}"
        )
    elif found.lasts_to_the_end:
        message = f"From step {first} on, to step {last}, steps take {after} instead of {before}"
    else:
        message = f"From step {first} to step {last}, steps take {after} instead of {before}"
    message += f", {found.after / (found.before or found.after):.1f} times as long."
    whose = f" on {words.ranks(found.ranks)}" if found.ranks else ""
    if found.reason in _SPENT_ON:
        message += f" What grew most{whose} is {_SPENT_ON[found.reason]}"
        message += f", {lines.where(found.site)}." if found.site else "."
    elif whose:
        message += f" The work grew{whose}."
    details = lines.details(found.site) | {
        "from_step": first,
        "to_step": last,
        "before": found.before,
        "after": found.after,
        "gradual": found.is_gradual,
        "reason": found.reason or None,
    }
    rank = found.ranks[0] if len(found.ranks) == 1 else None
    fix = fix_for(found.reason, found.site) if found.site and found.site.collects_garbage else None
    return Finding("slowdown", message, found.seconds, rank, fix, details, needs_floor=True)
