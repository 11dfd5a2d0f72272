"""Finds the steps from which a job became slower and stayed so."""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..watchdog.samples import profiles
from ..watchdog.samples.sites import Site
from . import caches, input_waits, lines
from .lines import Cause
from .run import Process, Run, StepKey
from .step_series import (
    AVOIDABLE,
    CROWDED_MACHINE,
    Piece,
    Series,
    blocks_of,
    jobs_in,
    mean_time_in,
    seconds_of,
    series_of,
    step_total,
    weighted_quantile,
)

_MOST_BLOCKS, _STEPS_IN_A_BLOCK, _LEAST_BLOCKS = 40, 5, 2
_SLOWER = 1.2
_LEAST_SECONDS, _LEAST_SHARE = 0.25, 0.05  # of the loss, and of all steps' time
# A machine's own speed drifts. Where nothing but the model's usual work grew, it takes more.
_SLOWER_WITHOUT_A_CAUSE, _LEAST_SHARE_WITHOUT_A_CAUSE = 1.75, 0.15
_SAMPLES_FOR_A_PRICE = 100
_LONGEST_BURST = 10  # steps
_COMPARED_STEPS = 50  # on each rank


class Slowdown(NamedTuple):
    job: list[Process]
    first: StepKey
    last: StepKey
    lasts_to_the_end: bool
    is_gradual: bool
    before: float  # seconds a step
    after: float
    seconds: float  # lost in all
    levels: list[tuple[StepKey, float]]  # the first step of each block, and its usual seconds
    ranks: list[int]  # those whose own work grew, unless that is all of them
    reason: str  # a category, or a phase; empty if nothing tells
    cause: Cause | None
    site: Site | None

    def level_at(self, key: StepKey) -> float:
        """What an ordinary step took around this one."""
        if not self.first <= key <= self.last:
            return self.before
        index = bisect.bisect_right(self.levels, (key, float("inf")))
        return max(level for _, level in self.levels[max(0, index - 1) : index + 1])


def _size(series: Series, piece: Piece) -> float:
    return (
        piece.step.tokens / series.usual_tokens
        if piece.step.tokens and series.usual_tokens
        else 1.0
    )


def _level(series: Series, pieces: Sequence[Piece]) -> float:
    """A host that runs ahead of its device waits in only some steps, which a median would miss."""
    values = [(piece.net_seconds / _size(series, piece), piece.steps) for piece in pieces]
    if series.process.may_run_ahead:
        return sum(value * steps for value, steps in values) / step_total(pieces)
    return weighted_quantile(values, 0.5)


def _least_steps_in_a_block(series: Series) -> int:
    """If the host waits for its device in one step of ten, a block must hold several such steps."""
    if not series.process.may_run_ahead:
        return _STEPS_IN_A_BLOCK
    middle = weighted_quantile(((p.seconds, p.seconds * p.steps) for p in series.warm), 0.5)
    waiting = step_total(piece for piece in series.warm if piece.seconds >= middle / 2)
    return _STEPS_IN_A_BLOCK * max(1, step_total(series.warm) // max(1, waiting))


def _raised(levels: list[float]) -> range:
    """The stretch of blocks that lies furthest above what came before it. It may have dips."""
    best, most = range(0), 0.0
    for first in range(1, len(levels)):
        before = statistics.median_low(levels[:first])
        above = list(itertools.accumulate(level - before * _SLOWER for level in levels[first:]))
        length = above.index(max(above)) + 1
        lost = sum(levels[first : first + length]) - before * length
        raised = sum(level > before * _SLOWER for level in levels[first : first + length])
        if (
            levels[first] > before * _SLOWER
            and raised >= max(_LEAST_BLOCKS, 0.75 * length)
            and lost > most
        ):
            best, most = range(first, first + length), lost
    return best


def _start_of_growth(levels: list[float], raised: range) -> int:
    """The block from which they have grown, at first too little to show."""
    pairs = itertools.combinations(raised, 2)
    slope = statistics.median((levels[b] - levels[a]) / (b - a) for a, b in pairs)
    middle = statistics.median(levels[index] - slope * index for index in raised)
    start = (min(levels[: raised.start]) - middle) / slope if slope > 0 else raised.start
    return min(max(round(start), 1), raised.start)


def _turning_point(series: Series, pieces: Sequence[Piece], middle: float, rises: bool) -> int:
    """The index that best parts the steps below the middle from those above it."""
    signs = (
        piece.steps
        if (piece.net_seconds / _size(series, piece) > middle) != rises
        else -piece.steps
        for piece in pieces
    )
    scores = list(itertools.accumulate(signs, initial=0))
    return scores.index(max(scores))


def _without_spikes(series: Series, block: Sequence[Piece], level: float) -> list[Piece]:
    """A spike, such as an evaluation, has its own finding or none."""
    limit = float("inf") if series.process.may_run_ahead else 2 * level + 0.005
    return [piece for piece in block if piece.net_seconds / _size(series, piece) <= limit]


def _grown_ranks(
    job: list[Process], early: list[Piece], late: list[Piece], growth: float
) -> list[Process]:
    """Those whose own work explains the growth, if their waits for each other are measured."""

    def own_work(process: Process, pieces: list[Piece]) -> float:
        keys = (piece.key for piece in pieces[:: len(pieces) // _COMPARED_STEPS + 1])
        return statistics.median(
            [process.steps[k].own_work for k in keys if k in process.steps] or [0.0]
        )

    if any("collective" in process.missing or process.may_run_ahead for process in job):
        return job
    return [
        process
        for process in job
        if own_work(process, late) - own_work(process, early) > growth / 2
    ]


def _explain(
    series: Series, early: list[Piece], late: list[Piece], growth: float
) -> tuple[str, Cause | None, Site | None]:
    if not (early and late):
        return "", None, None
    grown = profiles.excess(series.profile_of_a_step(late), series.profile_of_a_step(early))
    for category in AVOIDABLE:
        if mean_time_in(late, category) - mean_time_in(early, category) > growth / 2:
            if category == "input":
                return category, None, input_waits.site_of(series, late, early)
            cause = lines.main_cause(series, grown, growth)
            return category, cause, cause.site if cause else None
    if cause := lines.main_cause(series, profiles.only(grown, lines.is_own_work), growth):
        return series.loop.phase_of(cause.site), cause, cause.site
    # One line of the model's may have grown by itself, such as a hook that is added in every step.
    site = profiles.heaviest(profiles.only(grown, lambda site: lines.may_be_blamed(series, site)))
    on_line = profiles.only(grown, lambda other: site and other.location == site.location)
    if site is None or profiles.total(on_line) < growth / 3:
        by_phase = series.loop.by_phase(grown)
        return (
            next((phase for phase, time in by_phase.items() if time > growth / 2), ""),
            None,
            None,
        )
    earlier = profiles.only(
        series.profile_of_a_step(early), lambda other: other.location == site.location
    )
    is_alone = profiles.total(on_line) > max(0.7 * growth, 3 * profiles.total(earlier))
    cause = (
        lines.causes_in(series, on_line)[0]
        if is_alone and series.sample_count(early) > 10
        else None
    )
    return series.loop.phase_of(site), cause, site


def _slowdown(job: list[Process]) -> Slowdown | None:
    series = series_of(job[0])
    if not series.has_every_step:
        return None
    blocks = blocks_of(series.warm, _MOST_BLOCKS, _least_steps_in_a_block(series))
    levels = [_level(series, block) for block in blocks]
    if not (raised := _raised(levels)):
        return None
    quarter = max(1, len(raised) // 4)
    before = statistics.median_low(levels[: raised.start])
    at_first, after = (
        statistics.median(levels[i] for i in part) for part in (raised[:quarter], raised[-quarter:])
    )
    is_gradual = at_first - before < 0.6 * (after - before) and len(raised) >= 4
    ends = [0, *itertools.accumulate(map(len, blocks))]
    first, end = ends[raised.start], ends[raised.stop]
    if is_gradual:
        start = _start_of_growth(levels, raised)
        first, before = ends[start], statistics.median_low(levels[:start])
    else:
        after = statistics.median(levels[index] for index in raised)
        start, middle = ends[raised.start - 1], (before + after) / 2
        first = start + _turning_point(
            series, series.warm[start : ends[raised.start + 1]], middle, True
        )
        if raised.stop < len(blocks):
            start = ends[raised.stop - 1]
            end = start + _turning_point(
                series, series.warm[start : ends[raised.stop + 1]], middle, False
            )
    if not (slower := series.warm[first:end]):
        return None
    found = Slowdown(
        job, slower[0].key, slower[-1].key, raised.stop == len(blocks), is_gradual, before, after, 0.0,
        [(block[0].key, level) for block, level in zip(blocks, levels, strict=True)], [], "", None, None,
    )  # fmt: skip
    steady = [p for p in slower if _without_spikes(series, [p], max(after, found.level_at(p.key)))]
    lost = sum(
        (piece.net_seconds - before * _size(series, piece)) * piece.steps for piece in steady
    )
    late = steady[len(steady) // 2 :] if is_gradual else steady
    early = series.warm[: max(first, end // 6 * is_gradual)]
    early = _without_spikes(series, early, _level(series, early)) if early else []
    judged = _judged(found._replace(seconds=lost), early, late) if late and early else None
    if judged and judged.reason in ("input", "") and input_waits.worker_count(series):
        # Batches that were prepared ahead come in bursts, which move the median and not the mean.
        at_the_start = series.warm[: max(first, end // 3 * is_gradual)]
        if _mean(late, after) < _SLOWER * _mean(at_the_start, after):
            return None
    return judged and _priced_by_its_cause(judged, series.warm[:first], steady)


def _mean(pieces: list[Piece], level: float) -> float:
    """Without the stalls that no burst explains."""
    ordinary = [piece for piece in pieces if piece.seconds < _LONGEST_BURST * level]
    return seconds_of(ordinary) / (step_total(ordinary) or 1)


def _priced_by_its_cause(found: Slowdown, early: list[Piece], slower: list[Piece]) -> Slowdown:
    """The clock also counts what the machine's speed did meanwhile. The samples correct it if they are sure."""
    series = series_of(found.job[0])
    if (
        found.cause is None
        or found.ranks
        or found.reason in AVOIDABLE
        or len(early) < _STEPS_IN_A_BLOCK
    ):
        return found
    usual, now = (
        sum(c.seconds for c in lines.causes_in(series, profile) if c.is_like(found.cause))
        for profile in (series.profile_of_a_step(early), series.profile(slower))
    )
    whole, samples = seconds_of(slower), series.sample_count(slower)
    sampled = (now - usual * step_total(slower) * (not found.is_gradual)) * (
        1 - series.share_waiting_for_a_cpu(slower)
    )
    doubt = whole * (2 * now / whole * max(0.0, 1 - now / whole) / (samples or 1)) ** 0.5
    is_sure = (
        samples >= _SAMPLES_FOR_A_PRICE and usual < found.before / 4 and sampled > found.seconds / 2
    )
    is_far_off = abs(sampled - found.seconds) > max(2 * doubt, 0.1 * found.seconds)
    return found._replace(seconds=sampled) if is_sure and is_far_off else found


def _judged(found: Slowdown, early: list[Piece], late: list[Piece]) -> Slowdown | None:
    series = series_of(found.job[0])
    share = found.seconds / sum(piece.net_seconds * piece.steps for piece in series.warm)
    if found.seconds < _LEAST_SECONDS or share < _LEAST_SHARE:
        return None
    growth = _level(series, late) - _level(series, early)
    grown = _grown_ranks(found.job, early, late, growth) if len(found.job) > 1 else found.job
    if grown and grown[0] is not series.process:
        series, keys = (
            series_of(grown[0]),
            ({piece.key for piece in part} for part in (early, late)),
        )
        early, late = ([piece for piece in series.warm if piece.key in wanted] for wanted in keys)
    reason, cause, site = (
        _explain(series, early, late, growth) if grown else ("collective", None, None)
    )
    if reason == "input" and step_total(early) <= 2 * input_waits.worker_count(series) + 2:
        return None  # the first steps only took the batches that the workers had prepared
    waits = series.share_waiting_for_a_cpu(late) - series.share_waiting_for_a_cpu(early)
    if waits >= CROWDED_MACHINE and reason in profiles.MODEL_PHASES:
        return None  # an operator also waits for its other threads, which is not measured
    if not cause and reason not in AVOIDABLE:
        is_large = (
            found.after >= _SLOWER_WITHOUT_A_CAUSE * found.before
            and share >= _LEAST_SHARE_WITHOUT_A_CAUSE
        )
        if not is_large or series.is_on_a_busy_machine(late):
            return None
    ranks = [process.rank or 0 for process in grown] if len(grown) < len(found.job) else []
    return found._replace(ranks=ranks, reason=reason, cause=cause, site=site)


@caches.remember()
def slowdowns(run: Run) -> dict[Process, Slowdown]:
    """Of each process that takes part in one."""
    found = filter(None, map(_slowdown, jobs_in(run)))
    return {process: slowdown for slowdown in found for process in slowdown.job}


def distinct_slowdowns(run: Run) -> list[Slowdown]:
    return [found for process, found in slowdowns(run).items() if process is found.job[0]]
