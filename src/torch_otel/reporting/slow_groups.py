"""Sorts slow steps into groups with one cause each, by their period and by their stack samples."""

import collections
import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ..watchdog.samples import profiles
from ..watchdog.samples.sites import Site
from ..watchdog.samples.timeline import Profile
from . import caches, input_waits, lines
from .lines import Cause
from .run import Process, Run, StepKey
from .slow_losses import Blame, Loss, slow_steps
from .step_series import MOST_LOOKED_INTO, Piece, Series, series_of

_LEAST_REPEATS, _LEAST_REGULARITY, _MOST_PERIODS = 3, 0.6, 8
_SAMPLES_FOR_A_LINE = 3
_MOST_SINGLES = 50  # slow steps that are looked into one by one
_ORDINARY_STEPS = 4000
_PAUSES = ("checkpoint", "profiler")


class Group(NamedTuple):
    blame: Blame
    losses: list[Loss]
    period: int | None
    series: Series | None  # of the rank that caused it
    cause: Cause | None = None
    site: Site | None = None
    evaluation: float = 0.0  # the share of the loss that is an evaluation pass
    is_the_models: bool = False  # the samples show only more of the model's usual work

    @property
    def seconds(self) -> float:
        return sum(loss.seconds for loss in self.losses)

    @property
    def pieces(self) -> list[Piece]:
        keys = {loss.key for loss in self.losses}
        return [
            p for p in (self.series.pieces if self.series else ()) if p.is_listed and p.key in keys
        ]


def _regular(losses: list[Loss], seed: Loss) -> tuple[int, list[Loss]] | None:
    """The period of the steps that are about as slow as this one, and all steps in that rhythm."""
    peers = [loss for loss in losses if seed.seconds / 4 <= loss.seconds <= seed.seconds]
    gaps = collections.Counter(b.key.number - a.key.number for a, b in itertools.pairwise(peers))
    period = max((gap for gap in gaps if gap > 1), key=gaps.__getitem__, default=0)
    if not period:
        return None
    turn = collections.Counter(loss.key.number % period for loss in peers).most_common(1)[0][0]
    family = [
        x
        for x in losses
        if x.key.number % period == turn and seed.seconds / 20 <= x.seconds <= 4 * seed.seconds
    ]
    by_epoch = (list(group) for _, group in itertools.groupby(family, lambda loss: loss.key[:2]))
    turns = sum((group[-1].key.number - group[0].key.number) // period + 1 for group in by_epoch)
    is_regular = len(family) >= max(_LEAST_REPEATS, _LEAST_REGULARITY * max(turns, len(peers)))
    return (period, family) if is_regular else None


def _by_period(losses: list[Loss]) -> Iterator[tuple[int | None, list[Loss]]]:
    """The steps that have no period come last."""
    tried: set[StepKey] = set()
    for _ in range(_MOST_PERIODS):
        untried = (loss for loss in losses if loss.key not in tried)
        if (seed := max(untried, key=lambda loss: loss.seconds, default=None)) is None:
            break
        tried.add(seed.key)
        if found := _regular(losses, seed):
            yield found
            taken = {loss.key for loss in found[1]}
            losses = [loss for loss in losses if loss.key not in taken]
    if losses:
        yield None, losses


class _Explainer:
    """Compares groups of one process's slow steps with its ordinary ones."""

    def __init__(self, process: Process, slow: set[StepKey]) -> None:
        self.series = series = series_of(process)
        self._listed = {piece.key: piece for piece in series.pieces if piece.is_listed}
        ordinary = series.without(slow)
        self._ordinary = ordinary[:: len(ordinary) // _ORDINARY_STEPS + 1]
        self._usual = series.sampled(self._ordinary)

    def pieces(self, losses: list[Loss]) -> list[Piece]:
        return [self._listed[loss.key] for loss in losses if loss.key in self._listed]

    def explained(self, group: Group) -> Group:
        series, pieces, reason = self.series, self.pieces(group.losses), group.blame.reason
        trains = series.process.trains or series.loop.trains
        group = group._replace(series=series, evaluation=float(trains and reason == "extra_calls"))
        if (
            reason in ("cpu_contention", "device")
            or series.sample_count(pieces) < _SAMPLES_FOR_A_LINE
        ):
            return group
        ordinary_time = max(0.0, sum(piece.seconds for piece in pieces) - group.seconds)
        extra = profiles.excess(
            series.profile(pieces), profiles.scaled_to(self._usual, ordinary_time)
        )
        extra = profiles.scaled_to(extra, group.seconds)
        evaluation = self._evaluation(group, pieces, extra) if trains else 0.0
        group, rest = group._replace(evaluation=evaluation), group.seconds * (1 - evaluation)
        is_fetching = profiles.by_activity(extra).get("input", 0.0) > group.seconds / 2
        if (
            reason == "extra_calls" and is_fetching and not evaluation
        ):  # as when batches are skipped
            reason, group = "input", group._replace(blame=group.blame._replace(reason="input"))
        if reason == "input":
            return group._replace(site=input_waits.site_of(series, pieces, self._ordinary))
        own = profiles.only(extra, lambda site: lines.is_own_work(site) or site.activity in _PAUSES)
        cause = lines.main_cause(series, own, rest)
        if (
            reason == "gc"
            and cause
            and not cause.site.collects_garbage
            and len(pieces) < _LEAST_REPEATS
        ):
            cause = None  # a collection that starts by itself interrupts whatever line is running
        if cause:
            return group._replace(cause=cause, site=cause.site)
        site = profiles.heaviest(
            profiles.only(extra, lambda site: lines.may_be_blamed(series, site))
        )
        if reason != "gc" and site and self._is_new(site, extra):
            return group._replace(site=site)
        models = profiles.only(
            extra, lambda site: site.activity in ("forward", "backward", "optimizer")
        )
        return group._replace(is_the_models=profiles.total(models) > 0.6 * rest)

    def _is_new(self, site: Site, extra: Profile) -> bool:
        """Its line has most of the extra time, and little of an ordinary step's."""
        now, usually = (
            profiles.total(profiles.only(each, lambda other: other.location == site.location))
            / (profiles.total(each) or 1.0)
            for each in (extra, self._usual)
        )
        return now > 0.6 and usually < 0.05

    def _evaluation(self, group: Group, pieces: list[Piece], extra: Profile) -> float:
        """The share that is forward passes alone, on a schedule or from a line of their own."""
        models = profiles.only(extra, lambda site: not lines.is_own_work(site))
        spent = collections.defaultdict(float, profiles.by_activity(models))
        passes = profiles.only(models, lambda site: site.activity == "forward")
        lines_in_training = {frame for site in self._usual for frame in site.frames}
        elsewhere = profiles.only(
            passes, lambda site: not lines_in_training.issuperset(site.frames)
        )
        is_scheduled = (
            group.period or group.evaluation or profiles.total(elsewhere) > spent["forward"] / 2
        )
        share = (spent["forward"] + spent["input"]) / group.seconds
        heaviest = profiles.heaviest(passes)
        is_one_line = heaviest and not heaviest.call and self._is_new(heaviest, extra)
        samples = (
            self.series.sample_count(pieces) * spent["forward"] / sum(p.seconds for p in pieces)
        )
        is_enough = spent["forward"] >= 0.25 * group.seconds and (samples >= 4 or share > 0.6)
        if not (is_scheduled and is_enough) or is_one_line:
            return 0.0
        if spent["backward"] + spent["optimizer"] > 0.3 * spent["forward"]:
            return 0.0
        paused = (
            sum(piece.time_in("checkpoint") + piece.time_in("gc") for piece in pieces)
            / group.seconds
        )
        # An evaluation also does a little work of its own, such as adding up its losses.
        return max(0.0, 1 - paused) if share > 0.6 * (1 - paused) else share


def _common_period(losses: list[Loss]) -> int | None:
    """The period of one rhythm that has nearly all of this loss, and takes most of its turns."""
    numbers = sorted(loss.key.number for loss in losses)
    period = statistics.mode([b - a for a, b in itertools.pairwise(numbers)] or [1])
    if period < 2:
        return None
    turn = statistics.mode(number % period for number in numbers)
    family = [loss for loss in losses if loss.key.number % period == turn]
    turns = (numbers[-1] - numbers[0]) // period + 1
    is_regular = len(family) >= max(2 * _LEAST_REPEATS, _LEAST_REGULARITY * turns)
    is_nearly_all = sum(x.seconds for x in family) >= 0.8 * sum(x.seconds for x in losses)
    return period if is_regular and is_nearly_all else None


def _has_same_cause(one: Group, other: Group) -> bool:
    if one.blame != other.blame or bool(one.evaluation) != bool(other.evaluation):
        return False
    places = [group.site and group.site.location for group in (one, other)]
    if one.blame.reason == "gc":  # those that start by themselves do so on any line
        return (
            len({bool(group.site and group.site.collects_garbage) for group in (one, other)}) == 1
        )
    if any(places) and not all(places):  # on a busy machine, some of them show no line
        return bool(_common_period(one.losses + other.losses))
    if any(places):
        return places[0] == places[1] or bool(one.cause and one.cause.is_like(other.cause))
    return (one.period, one.is_the_models) == (other.period, other.is_the_models)


def _merged(groups: list[Group]) -> list[Group]:
    """One cause is one group, which has the line of its largest part."""
    merged: list[Group] = []
    for group in sorted(groups, key=lambda group: -group.seconds):
        index = next((at for at, known in enumerate(merged) if _has_same_cause(known, group)), None)
        if index is None:
            merged.append(group)
            continue
        known = merged[index]
        evaluating = known.evaluation * known.seconds + group.evaluation * group.seconds
        own_period = known.period if group.period in (None, known.period) else None
        merged[index] = known._replace(
            losses=sorted(known.losses + group.losses, key=lambda loss: loss.key),
            evaluation=evaluating / (known.seconds + group.seconds),
            period=_common_period(known.losses + group.losses) or own_period,
            cause=known.cause or group.cause,
            site=known.site or group.site,
        )
    return merged


def _groups(blame: Blame, losses: list[Loss], explainer: _Explainer | None) -> list[Group]:
    groups = [Group(blame, family, period, None) for period, family in _by_period(losses)]
    if explainer is None:
        return groups
    if groups[-1].period is None:
        rest = sorted(groups.pop().losses, key=lambda loss: -loss.seconds)
        sampled = (
            explainer.series.sample_count(explainer.pieces([x])) for x in rest[:_MOST_SINGLES]
        )
        singles = [
            x for x, count in zip(rest, sampled, strict=False) if count >= 2 * _SAMPLES_FOR_A_LINE
        ]
        groups += [Group(blame, [loss], None, None) for loss in singles]
        # The others are too short to tell alone. Those of about one length are taken together.
        others = [loss for loss in rest if loss not in singles]
        middle = statistics.median_high([loss.seconds for loss in others[:_MOST_SINGLES]] or [0.0])
        for is_long in (True, False):
            if part := sorted(
                (x for x in others if (x.seconds > middle / 3) == is_long), key=lambda x: x.key
            ):
                groups.append(Group(blame, part, None, None))
    return _merged(list(map(explainer.explained, groups)))


@caches.remember()
def slow_groups(run: Run) -> list[Group]:
    by_blame = slow_steps(run).losses
    slow = {loss.key for losses in by_blame.values() for loss in losses}
    explainers: dict[Process, _Explainer] = {}
    groups = []
    for blame, losses in sorted(
        by_blame.items(), key=lambda item: -sum(x.seconds for x in item[1])
    ):
        culprits = collections.Counter(process for loss in losses for process in loss.culprits)
        process = max(culprits, key=culprits.__getitem__, default=None)
        if process and process not in explainers and len(explainers) < 4 * MOST_LOOKED_INTO:
            explainers[process] = _Explainer(process, slow)
        groups += _groups(blame, losses, explainers.get(process) if process else None)
    return groups


def evaluation_steps(run: Run, process: Process) -> set[StepKey]:
    groups = (group for group in slow_groups(run) if group.evaluation)
    return {loss.key for group in groups for loss in group.losses if process in loss.culprits}


def evaluation_seconds(run: Run) -> dict[str, float]:
    """The mean over ranks, by the row of the time table that would otherwise have it."""
    seconds = {"work": 0.0, "unknown": 0.0}
    for group in slow_groups(run):
        for loss in group.losses if group.evaluation else ():
            for process in loss.culprits:
                step = process.steps[loss.key]
                own = loss.seconds * group.evaluation - step.times.input - step.before.input
                row = "unknown" if step.gap > loss.seconds / 2 else "work"
                seconds[row] += max(0.0, own - step.times.cpu_contention) / run.rank_count
    return seconds
