"""Steps that took far longer than usual, with the rank and the line that made them so."""

import statistics
from collections.abc import Iterator

from ... import schema
from .. import input_waits, lines, words
from ..run import Run
from ..slow_groups import Group, slow_groups
from ..slow_losses import VAGUE, Loss, SlowSteps, slow_steps
from ..steady_costs import steady_costs
from ..step_series import CROWDED_MACHINE, seconds_of, step_total
from .common import Finding
from .fixes import TIME_THE_DEVICE, fix_for
from .gpu_health import with_gpu_health

_LEAST_EXCESS = 0.05  # seconds, of a finding
_LEAST_VAGUE_EXCESS = 0.2  # the same, where a busy machine alone could be the reason
# Every job logs, saves and collects. That is a finding if it takes this share, or one step this long.
_LEAST_ROUTINE_SHARE, _LONG_PAUSE = 0.08, 0.5
_LARGE_BATCH = 5  # times the usual step
_BECAUSE = {
    "input": "waited for its DataLoader",
    "checkpoint": "was in a checkpoint",
    "gc": "was in Python's garbage collector",
    "profiler": "was starting, stopping or exporting a profiler",
    "cpu_contention": "waited for a CPU, or for another thread to let go of the GIL",
    "extra_calls": "made many more calls than usual",
    "device": "had work that took longer on the device",
    "unknown": "spent the time in nothing that is measured",
}


def find_slow_steps(run: Run) -> Iterator[Finding]:
    steady = [cost for costs in steady_costs(run) for cost in costs]
    for group in slow_groups(run):
        losses = [x for x in group.losses if not any(cost.includes(group, x) for cost in steady)]
        if group.blame.reason in VAGUE and not (group.site or group.period):
            losses = [loss for loss in losses if loss.seconds >= _LEAST_EXCESS]
        if group.blame.reason in VAGUE and group.series and group.series.process.routes:
            losses = [loss for loss in losses if loss.seconds >= _LONG_PAUSE]  # requests vary
            losses = [loss for loss in losses if not _waited_for_a_model_worker(run, loss)]
        losses = [loss._replace(seconds=loss.seconds * (1 - group.evaluation)) for loss in losses]
        group = group._replace(losses=losses)
        if losses and _is_worth_telling(group):
            yield _finding(run, group)
    if slow_steps(run).period:
        yield _host_time_finding(slow_steps(run))


def _waited_for_a_model_worker(run: Run, loss: Loss) -> bool:
    """Some servers run the model in a process that takes no steps. Its compile has the finding."""
    (server, *_), compiles = loss.culprits, run.rows(schema.COMPILE)
    step, host = server.steps[loss.key], server.resource.get(schema.HOST)
    rows = (row for p, row in compiles if not p.steps and p.resource.get(schema.HOST) == host)
    beside = sum(max(0, min(row.end, step.end) - max(row.start, step.start)) for row in rows)
    return beside / 1e9 >= loss.seconds / 2


def _starts_workers(group: Group) -> bool:
    pieces = group.pieces if group.blame.reason == "input" else []
    return bool(
        group.series and len(input_waits.starts_workers(group.series, pieces)) > len(pieces) / 2
    )


def _is_worth_telling(group: Group) -> bool:
    reason, series = group.blame.reason, group.series
    if group.seconds < (_LEAST_VAGUE_EXCESS if reason in VAGUE else _LEAST_EXCESS):
        return False
    if series is None or not series.warm:
        return True
    longest, whole = max(loss.seconds for loss in group.losses), seconds_of(series.warm)
    is_a_pause = reason in ("checkpoint", "gc") or (
        group.site and group.site.activity == "checkpoint"
    )
    is_routine = group.period or is_a_pause or group.evaluation or _starts_workers(group)
    is_small = group.seconds < max(_LEAST_ROUTINE_SHARE * whole, _LONG_PAUSE / 2)
    if is_routine and is_small and (group.period or longest < _LONG_PAUSE):
        return False
    if reason not in (*VAGUE, "extra_calls") or group.cause:
        return True
    if not group.site and series.process.samples and longest < _LONG_PAUSE / 2:
        return bool(group.period) and not group.is_the_models  # the samples would have shown a line
    slow = {loss.key for loss in group.losses}
    others = [piece for piece in series.warm if piece.key not in slow]
    usual = seconds_of(others) / (step_total(others) or 1)
    if series.is_on_a_busy_machine(others) and longest < 2 * _LONG_PAUSE:
        return False
    extra = statistics.median_high(loss.seconds for loss in group.losses)
    return not (group.is_the_models and extra < _LARGE_BATCH * usual and longest < 2 * _LONG_PAUSE)


def _host_time_finding(found: SlowSteps) -> Finding:
    message = f"One step in {found.period} takes {words.duration(found.with_wait)} on the host, and the others "
    message += f"{words.duration(found.without_wait)}, as when the host runs ahead of the device "
    message += "and then waits for it. "
    message += "Host time cannot be trusted to say which step was slow."
    return Finding("host_time", message, fix=TIME_THE_DEVICE, details={"period": found.period})


def _which_steps(group: Group) -> str:
    worst, lost = max(group.losses, key=lambda loss: loss.seconds), words.duration(group.seconds)
    steps = words.numbered("step", (loss.key.number for loss in group.losses))
    routes = {process.steps[loss.key].route for loss in group.losses for process in loss.culprits}
    route = f" ({', '.join(sorted(routes)[:3])})" if any(routes) else ""
    if group.period:
        each = words.duration(statistics.median(loss.seconds for loss in group.losses))
        share = (
            group.seconds / seconds_of(group.series.warm)
            if group.series and group.series.warm
            else 0
        )
        in_all = f"{lost} in all" + (f", {min(share, 1):.0%} of the steps' time" if share else "")
        return f"Every {words.ordinal(group.period)} step takes {each} longer than usual ({steps}; {in_all})"
    in_all = f" in all (step {worst.key.number}: {words.duration(worst.seconds)})"
    return f"{steps.capitalize()}{route} took {lost} longer than usual{in_all if len(group.losses) > 1 else ''}"


def _share_without_a_cpu(group: Group) -> float:
    """0 if it is small. Only the step's own thread is measured, and not those that it waits for."""
    share = group.series.share_waiting_for_a_cpu(group.pieces) if group.series else 0.0
    return share if share >= CROWDED_MACHINE else 0.0


def _why(run: Run, group: Group) -> str:
    (reason, named), site = group.blame, group.site
    if reason == "collective":
        return "ranks waited in collectives, and no rank's own work is known to explain it"
    who = "the job" if run.rank_count == 1 else words.ranks(named) if named else "several ranks"
    because = _BECAUSE[reason]
    if _starts_workers(group):
        because += " to start new workers"
    if reason in ("unknown", "extra_calls") and site:
        because = f"spent the time {lines.where(site)}"
    elif reason == "unknown" and group.is_the_models and (share := _share_without_a_cpu(group)):
        because = f"spent the time in the model's usual work, and waited for a CPU for {share:.0%} of those steps"
    elif reason == "unknown" and group.is_the_models:
        because = "spent the time in the model's usual work, as a larger batch would"
    elif site:
        is_set_off = reason == "gc" and not site.collects_garbage
        because += f", {'set off ' * is_set_off}{lines.where(site)}"
    is_one = run.rank_count == 1 or len(named) == 1
    return f"{who} {because if is_one else because.replace('was ', 'were ', 1).replace(' its ', ' their ', 1)}"


def _finding(run: Run, group: Group) -> Finding:
    (reason, named), losses = group.blame, group.losses
    waiting = sorted({rank or 0 for loss in losses for rank in loss.waiting}) if named else []
    message = f"{_which_steps(group)}: {_why(run, group)}"
    message += f", and {words.ranks(waiting)} waited." if waiting else "."
    details = lines.details(group.site) | {
        "reason": reason,
        "steps": [loss.key.number for loss in losses],
        "period": group.period,
        "trace_id": max(losses, key=lambda loss: loss.seconds).trace_id or None,
        "ranks": sorted(rank for rank in named if rank is not None),
        "waiting_ranks": waiting,
    }
    rank = next(iter(named)) if len(named) == 1 else None
    fix = input_waits.KEEP_WORKERS if _starts_workers(group) else fix_for(reason, group.site)
    fix = fix if len(losses) > 1 else None
    finding = Finding("slow_steps", message, group.seconds, rank, fix, details, needs_floor=True)
    worst = max(losses, key=lambda loss: loss.seconds)
    if reason == "device" and len(named) == 1:
        step = worst.culprits[0].steps[worst.key]
        return with_gpu_health(finding, worst.culprits[0], step.start, step.end)
    return finding
