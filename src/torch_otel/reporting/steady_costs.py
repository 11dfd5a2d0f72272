"""What most steps pay for, other than the model's work."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import schema
from ..watchdog.samples import profiles
from ..watchdog.samples.sites import Site
from ..watchdog.samples.source_lines import Work
from . import caches, input_waits, lines
from .lines import Cause
from .run import Process, Run, StepKey
from .slow_groups import Group, evaluation_steps, slow_groups
from .slow_losses import Loss
from .step_series import (
    AVOIDABLE,
    MOST_LOOKED_INTO,
    Piece,
    Series,
    jobs_in,
    seconds_of,
    series_of,
    step_total,
    weighted_quantile,
)

LEAST_SHARE = 0.1
# Work on tensors outside the three phases is often part of training, so it takes more to name it.
# So does the work of a library that runs the loop, and work that may be part of the loss.
_LEAST_SHARE_OF_TENSORS, _LEAST_SHARE_OF_THE_LOOP = 0.17, 0.35
_LEAST_STEPS, _LEAST_SECONDS, _LEAST_SAMPLES = 10, 0.1, 10
_STALL_FACTOR, _LEAST_STALL = 5, 0.02


class SteadyCost(NamedTuple):
    series: Series
    reason: str  # a category of steps, or `python`
    seconds: float
    share: float
    steps: int
    site: Site | None
    cause: Cause | None = None
    stalls: frozenset[StepKey] = frozenset()  # the steps that lost far more than most
    longest: float = 0.0  # the most that any other step paid, if a clock measured it
    worker_starts: int = 0  # if those have most of the cost

    def includes(self, group: Group, loss: Loss) -> bool:
        """Whether a slow step is only one in which this cost was higher than usual."""
        if group.series is self.series:
            is_a_stall = loss.key in self.stalls
        else:  # another rank's step, of which this rank knows only the size
            is_a_stall = loss.seconds > 2 * max(
                _STALL_FACTOR * self.seconds / self.steps, self.longest
            )
        if self.reason == "python":
            # Collections that the line sets off cannot be elsewhere if the steps have no room.
            is_within = group.seconds > self.seconds / self.share - self.seconds
            is_alike = self.cause is not None and self.cause.is_like(group.cause)
            return (is_alike or (is_within and group.blame.reason == "gc")) and not is_a_stall
        return group.blame.reason == self.reason and not is_a_stall


def _in_category(series: Series, pieces: list[Piece], category: str) -> SteadyCost | None:
    # Workers hand over their batches in turn and ahead of time, so only one step of several may wait.
    workers = input_waits.worker_count(series) if category == "input" else 0
    usual = weighted_quantile(
        ((p.time_in(category), p.steps) for p in pieces), 1 - 1 / (2 * (workers + 1))
    )
    stalls = [p for p in pieces if p.time_in(category) > max(_STALL_FACTOR * usual, _LEAST_STALL)]
    starts = input_waits.starts_workers(series, pieces) if workers else []
    starts = starts if len(starts) > 1 else []
    stalled = frozenset(piece.key for piece in stalls) - {piece.key for piece in starts}
    paying = [piece for piece in pieces if not (piece.is_listed and piece.key in stalled)]
    seconds = sum(piece.time_in(category) * piece.steps for piece in paying)
    at_starts = sum(piece.time_in(category) for piece in starts)
    share, is_at_starts = seconds / seconds_of(paying), at_starts > seconds / 2
    if share < LEAST_SHARE or not (is_at_starts or usual > seconds / step_total(paying) / 10):
        return None
    found = SteadyCost(series, category, seconds, share, step_total(paying), None, stalls=stalled)
    found = found._replace(longest=max(piece.time_in(category) for piece in paying))
    if category == "input":
        site = input_waits.site_of(series, starts if is_at_starts else paying)
        return found._replace(site=site, worker_starts=len(starts) * is_at_starts)
    profile = series.profile(paying)
    if category == "checkpoint":
        profile = profiles.only(profile, lambda site: site.activity == category)
    else:
        explicit = profiles.only(profile, lambda site: site.collects_garbage)
        profile = (
            explicit
            if profiles.total(explicit) > seconds / 2
            else profiles.only(profile, lines.is_own_work)
        )
    cause = lines.main_cause(series, profile, seconds)
    return found._replace(cause=cause, site=cause.site if cause else None)


def _least_share(series: Series, cause: Cause) -> float:
    site = cause.site
    if series.loop.phase_of(site) != site.activity or site.frames[-1][:2] in series.loop.lines:
        return _LEAST_SHARE_OF_THE_LOOP
    return _LEAST_SHARE_OF_TENSORS if site.work is Work.TENSORS else LEAST_SHARE


def _in_python(series: Series, pieces: list[Piece], groups: list[Group]) -> Iterator[SteadyCost]:
    """Long stalls are left out of the samples, or one could take the place of a line beside it."""
    usual = weighted_quantile(((piece.seconds, piece.steps) for piece in pieces), 0.5)
    losses = (loss for group in groups for loss in group.losses)
    stalled = frozenset(loss.key for loss in losses if loss.seconds > 2 * _STALL_FACTOR * usual)
    rest = [piece for piece in pieces if not (piece.is_listed and piece.key in stalled)]
    groups = [g._replace(losses=[x for x in g.losses if x.key not in stalled]) for g in groups]
    for cost in _in_samples(series, rest, groups):
        steps = step_total(pieces)
        seconds = cost.seconds * steps / cost.steps  # the stalled steps paid it too
        share, stalls = seconds / seconds_of(pieces), cost.stalls | stalled
        yield cost._replace(seconds=seconds, share=share, steps=steps, stalls=stalls)


def _in_samples(series: Series, pieces: list[Piece], groups: list[Group]) -> Iterator[SteadyCost]:
    whole, samples = seconds_of(pieces), series.sample_count(pieces)
    # Outside training and the model, a step's own code is simply what the step is for.
    has_a_model = series.process.trains or series.loop.lines
    sampled = series.profile(pieces)
    profile = profiles.only(sampled, lines.is_own_work) if has_a_model else {}
    # The device went on working for as long as it had work queued, in part while the host waited.
    waited = profiles.only(sampled, lambda site: site.waits_for_device)
    hidden = max(0.0, sum(p.step.queued * p.steps for p in pieces) - profiles.total(waited))
    for cause in lines.causes_in(series, profile):
        alike = [group for group in groups if cause.is_like(group.cause)]
        in_slow_steps = sum(group.seconds for group in alike)
        in_most_steps = cause.seconds - in_slow_steps - hidden
        share = in_most_steps / (whole - in_slow_steps or 1.0)
        doubt = (2 * share * (1 - share) / samples) ** 0.5 if 0 < share < 1 else 0.0
        is_steady = in_most_steps > 0.35 * cause.seconds and share - doubt >= _least_share(
            series, cause
        )
        if is_steady and samples * in_most_steps / whole >= _LEAST_SAMPLES:
            each = in_most_steps / step_total(pieces)
            stalls = [
                x for group in alike for x in group.losses if x.seconds > 2 * _STALL_FACTOR * each
            ]
            seconds = cause.seconds - hidden - sum(loss.seconds for loss in stalls)
            reason = "gc" if cause.site.call == "gc.collect" else "python"
            steps, stalled = step_total(pieces), frozenset(loss.key for loss in stalls)
            yield SteadyCost(
                series, reason, seconds, seconds / whole, steps, cause.site, cause, stalled
            )


def _of_process(run: Run, process: Process) -> list[SteadyCost]:
    series = series_of(process)
    pieces = series.without(evaluation_steps(run, process))
    if not series.has_every_step or step_total(pieces) < _LEAST_STEPS or not seconds_of(pieces):
        return []
    found = list(filter(None, (_in_category(series, pieces, name) for name in AVOIDABLE)))
    groups = [
        group for group in slow_groups(run) if group.series is series and not group.evaluation
    ]
    for cost in _in_python(series, pieces, groups):
        # A line that sets off collections is sampled for as long as they last.
        known = next(
            (other for other in found if cost.cause and cost.cause.is_like(other.cause)), None
        )
        if known and cost.reason == "python" and cost.seconds > 1.5 * known.seconds:
            found.remove(known)
        elif known:
            continue
        found.append(cost)
    return [cost for cost in found if cost.seconds >= _LEAST_SECONDS]


def _counted(process: Process) -> float:
    totals = (
        t
        for metric in (schema.STEP_SECONDS, schema.BETWEEN_STEPS)
        for t in process.totals_of(metric.name)
    )
    return sum(total.value for labels, total in totals if labels.get("category") in AVOIDABLE)


@caches.remember()
def steady_costs(run: Run) -> list[list[SteadyCost]]:
    """Each cause with what it costs on the first ranks, and on those whose counters are highest."""
    causes: dict[object, list[SteadyCost]] = {}
    for job in jobs_in(run):
        half = MOST_LOOKED_INTO // 2
        for process in dict.fromkeys(job[:half] + sorted(job, key=_counted)[-half:]):
            for cost in _of_process(run, process):
                place = cost.site.location if cost.site and cost.reason == "python" else None
                causes.setdefault((cost.reason, place), []).append(cost)
    return [sorted(costs, key=lambda cost: -cost.seconds) for costs in causes.values()]
