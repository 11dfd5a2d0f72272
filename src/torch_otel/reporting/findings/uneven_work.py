"""Stragglers and imbalance. Every rank's step takes as long, so only their own work tells them apart."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ... import schema
from ...watchdog.samples import profiles
from ...watchdog.samples.sites import Site
from .. import input_waits, lines, words
from ..run import Process, Run, StepKey, StepTime
from ..step_series import series_of
from .common import Finding
from .gpu_health import with_gpu_health
from .host_stragglers import stragglers_on_the_host

_SLOWER = 1.1
_UNEVEN = 1.15  # each step's slowest rank over its median one
_LEAST_STEPS, _BLOCK = 10, 20
_LEAST_SECONDS, _LEAST_SHARE = 0.003, 0.03  # of a step; a rank that also logs is no straggler
_WARM_UP = 2  # steps


class _Excess(NamedTuple):
    """One rank's work against its peers', over the steps in which it was steadily higher."""

    rank: int
    ratio: float
    own: float
    seconds: float  # in all
    steps: list[StepKey]  # those that were compared
    each: float  # seconds a step


def _usual(times: list[float]) -> float:
    """As in the alerts: the median, but the lower of two, so that a straggler is not its own measure."""
    return statistics.median(times) if len(times) > 2 else min(times)


class _Peers:
    """Ranks that do the same work, and each step's sorted times."""

    def __init__(self, processes: list[Process]) -> None:
        self.processes = {process.rank or 0: process for process in processes}
        self._has_lists = processes[0].has_step_lists
        self.work = {
            rank: {
                k: s.own_work for k, s in itertools.islice(process.steps.items(), _WARM_UP, None)
            }
            for rank, process in self.processes.items()
        }
        by_step = collections.defaultdict(list)
        for work in self.work.values():
            for key, seconds in work.items():
                by_step[key].append(seconds)
        self.by_step = {key: sorted(times) for key, times in by_step.items()}
        self.usual = {key: _usual(times) for key, times in self.by_step.items() if len(times) > 1}
        step = statistics.median(step.seconds + step.gap for step in processes[0].steps.values())
        self.least = max(_LEAST_SECONDS, _LEAST_SHARE * step)
        self.median = statistics.median(map(_usual, self.by_step.values()))

    def steps_from(self, first: StepKey, last: StepKey, rank: int) -> int:
        """With those that are in no list, because they were short or a summary had no room."""
        steps = self.processes[rank].steps.items()
        return 1 + sum(
            1 + s.skipped - s.is_only_a_span * self._has_lists
            for k, s in steps
            if first < k <= last
        )

    def all_steps(self) -> int:
        return self.steps_from(min(self.by_step), max(self.by_step), min(self.processes))

    def excess(self, rank: int) -> _Excess | None:
        """Over the whole run, or else over its longest stretch of slow blocks of steps."""
        work, usual = self.work[rank], self.usual
        keys = [key for key in work if usual.get(key, 0) > 0]
        ratios = [work[key] / usual[key] for key in keys]
        blocks = [_is_steady(ratios[at : at + _BLOCK]) for at in range(0, len(keys), _BLOCK)]
        if not _is_steady(ratios):
            runs = (
                list(run)
                for slow, run in itertools.groupby(range(len(blocks)), blocks.__getitem__)
                if slow
            )
            longest = max(runs, key=len, default=[])
            if len(longest) < max(2, len(blocks) // 10):
                return None
            stretch = slice(longest[0] * _BLOCK, (longest[-1] + 1) * _BLOCK)
            keys, ratios = keys[stretch], ratios[stretch]
        extra = statistics.median(work[key] - usual[key] for key in keys)
        own = statistics.median(work[key] for key in keys)
        steps = self.steps_from(keys[0], keys[-1], rank)
        found = _Excess(rank, statistics.median(ratios), own, extra * steps, keys, extra)
        return found if extra >= self.least else None


def _is_steady(ratios: list[float]) -> bool:
    ordered, count = sorted(ratios), len(ratios)
    return (
        count >= _LEAST_STEPS
        and round(ordered[count // 2], 2) >= _SLOWER
        and ordered[count // 4] >= 1.05
    )


def _measure_their_waits(processes: list[Process]) -> bool:
    """Otherwise the time in which a rank waits for its peers is counted as its own work."""
    steps = (step for process in processes for step in process.steps.values())
    is_missing = any("collective" in p.missing for p in processes if p.rank is not None)
    return not is_missing and any(step.times.collective or step.before.collective for step in steps)


def find_uneven_work(run: Run) -> Iterator[Finding]:
    told: set[tuple[str, int | None, object]] = set()
    for processes in reversed(run.attempts.values()):
        stages = collections.defaultdict(list)
        for process in processes:
            if process.rank is not None and len(process.steps) >= _LEAST_STEPS + _WARM_UP:
                stages[process.resource.get(schema.STAGE)].append(process)
        is_measured = _measure_their_waits(processes)
        groups = {stage: _Peers(ranks) for stage, ranks in stages.items() if is_measured}
        on_host = (
            f for ranks in stages.values() if not groups for f in stragglers_on_the_host(ranks)
        )
        within = (finding for stage, peers in groups.items() for finding in _within(stage, peers))
        for finding in (*within, *on_host, *_heavy_stages(groups)):
            if (key := (finding.kind, finding.rank, finding.details.get("stage"))) not in told:
                told.add(key)
                yield finding


def _within(stage: object, peers: _Peers) -> Iterator[Finding]:
    slow = [excess for rank in peers.work if (excess := peers.excess(rank))]
    whose = "" if stage is None else f" in stage {stage}"
    if _is_a_block(slow, len(peers.work)):
        ranks, ratio = [excess.rank for excess in slow], statistics.median(e.ratio for e in slow)
        message = f"{words.ranks(ranks).capitalize()} all do {ratio:.2f} times the work of the other ranks{whose}, "
        message += "as a heavier pipeline stage or a slower host would. No one rank is to blame."
        details = {"reason": "ranks", "ranks": ranks, "ratio": ratio}
        yield Finding(
            "imbalance", message, max(e.seconds for e in slow), details=details, needs_floor=True
        )
    else:
        yield from (_straggler(excess, peers, whose) for excess in slow)
    if not slow and (finding := _changing_slowest(peers, whose)):
        yield finding


def _is_a_block(slow: list[_Excess], ranks: int) -> bool:
    """Many slow ranks, or a few neighbours that are slow alike."""
    if len(slow) < 2:
        return False
    ratios = [excess.ratio for excess in slow]
    return len(slow) >= ranks / 4 or (len(slow) >= 8 and max(ratios) < min(ratios) * _SLOWER)


def _straggler(excess: _Excess, peers: _Peers, whose: str) -> Finding:
    rank, ratio, own, seconds, keys, each = excess
    message = f"Rank {rank} is a straggler: its own work takes {words.duration(own)} a step, {ratio:.2f} times "
    message += f"that of its peers{whose}, in steps {keys[0].number} to {keys[-1].number}"

    def lead(measure: Callable[[StepTime], float]) -> float:
        medians = {
            number: statistics.median(map(measure, process.steps.values()))
            for number, process in peers.processes.items()
            if number == rank or number < min(peers.processes) + 8
        }
        return medians[rank] - min(medians.values())

    reason, half = "work", each / 2
    if lead(lambda step: step.times.input + step.before.input) > half:
        reason, message = "input", f"{message}. Most of the difference is its DataLoader"
    elif lead(lambda step: step.gap - step.before.collective) > half:
        reason = "between_steps"
        message += ". Most of the difference lies between its `step()` blocks"
    elif lead(lambda step: step.queued) > half:
        reason, message = "device", f"{message}. Most of the difference is work on its device"
    if site := _line_against_peers(excess, peers, reason):
        message += f". It spends the extra time {lines.where(site)}"
    host = peers.processes[rank].resource.get(schema.HOST)
    details = {"ratio": ratio, "reason": reason, "host": host, **lines.details(site)}
    finding = Finding("straggler", f"{message}.", seconds, rank, None, details, needs_floor=True)
    process = peers.processes[rank]
    during = process.steps[keys[0]].start, process.steps[keys[-1]].end
    return with_gpu_health(finding, process, *during) if reason == "device" else finding


def _line_against_peers(excess: _Excess, peers: _Peers, reason: str) -> Site | None:
    """The peer that it is compared with is one that did the usual work."""
    keys, process = set(excess.steps), peers.processes[excess.rank]
    if not process.samples or reason == "device":
        return None
    others = peers.work.keys() - {excess.rank}
    usual_first = sorted(others, key=lambda rank: statistics.median(peers.work[rank].values()))
    own, peer = (
        series_of(process),
        series_of(peers.processes[usual_first[(len(usual_first) - 1) // 2]]),
    )
    steps, peers_steps = ([p for p in series.warm if p.key in keys] for series in (own, peer))
    if reason == "input":
        return input_waits.site_of(own, steps)
    if not (usual := peer.profile_of_a_step(peers_steps)):
        return None
    extra = profiles.only(profiles.excess(own.profile_of_a_step(steps), usual), lines.is_own_work)
    cause = lines.main_cause(own, extra, excess.each)
    return cause.site if cause else None


def _changing_slowest(peers: _Peers, whose: str) -> Finding | None:
    pairs = [(peers.by_step[key][-1], usual) for key, usual in peers.usual.items() if usual > 0]
    if len(pairs) < _LEAST_STEPS:
        return None
    ratio = statistics.median(slowest / usual for slowest, usual in pairs)
    extra = statistics.median(slowest - usual for slowest, usual in pairs)
    if ratio < _UNEVEN or extra < 3 * peers.least:
        return None
    message = f"Work is uneven{whose}: the slowest rank changes from step to step, and takes {ratio:.2f} times "
    message += (
        "as long as the median one, as batches of unequal length would. No one rank is to blame."
    )
    details = {"reason": "varying", "ratio": ratio}
    return Finding(
        "imbalance", message, extra * peers.all_steps(), details=details, needs_floor=True
    )


def _heavy_stages(groups: dict[object, _Peers]) -> Iterator[Finding]:
    for stage, peers in groups.items():
        usual = _usual([other.median for other in groups.values()])
        if (
            stage is not None
            and usual > 0
            and peers.median >= max(usual * _SLOWER, usual + peers.least)
        ):
            message = f"Pipeline stage {stage} ({words.ranks(peers.work)}) has {words.duration(peers.median)} of work "
            message += (
                f"a step, against {words.duration(usual)} in the others. No one rank is to blame."
            )
            details = {"reason": "stage", "stage": stage, "ratio": peers.median / usual}
            # Work can be moved between stages, but not removed.
            balanced = statistics.fmean(other.median for other in groups.values())
            seconds = (peers.median - balanced) * peers.all_steps()
            yield Finding("imbalance", message, seconds, details=details, needs_floor=True)
