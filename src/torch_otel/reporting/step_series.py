"""Every step of a process in order, with the stack samples that were taken in it."""

import bisect
import collections
import functools
import itertools
import statistics
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import schema
from ..watchdog.samples import profiles
from ..watchdog.samples.timeline import Interval, Profile, Timeline
from ..watchdog.samples.training_loop import TrainingLoop
from . import caches, summary, summary_format
from .run import Process, Run, StepKey, StepTime

MOST_LOOKED_INTO = 8  # processes, of any number that do the same
AVOIDABLE = ("input", "gc", "checkpoint")  # the categories that can be a lasting cost
_BUSY_MACHINE = 0.05  # the share of the time in which steps wait for a CPU
CROWDED_MACHINE = 0.15  # the same share, from which that alone may explain a slower model
_LEAST_LISTED = 0.8  # of the steps; a run folder of an earlier release has a sample of short ones


class Piece(NamedTuple):
    """One step, or the short and ordinary ones that lie between two listed steps."""

    key: StepKey  # of the step, or of the listed one that follows
    steps: int
    start: int
    end: int
    seconds: float  # of each, with the time before it unless that may be idle
    step: StepTime  # itself, or an ordinary one that stands for them
    is_listed: bool

    @property
    def net_seconds(self) -> float:
        """Of each, less what compiles and a busy machine took."""
        times = self.step.times
        lost: float = times.compile + times.compile_wait + times.cpu_contention + times.profiler
        if self.is_listed:
            return max(0.0, self.seconds - lost - self.step.before.compile)
        return self.seconds * max(0.0, 1 - lost / (self.step.seconds or 1.0))

    def time_in(self, category: str) -> float:
        """Of each."""
        return float(getattr(self.step.times, category) + getattr(self.step.before, category))


def weighted_quantile(values: Iterable[tuple[float, float]], share: float) -> float:
    """Of pairs of a value and its weight."""
    ordered = sorted(values)
    reached = list(itertools.accumulate(weight for _, weight in ordered))
    return ordered[bisect.bisect_left(reached, share * reached[-1])][0] if ordered else 0.0


def step_total(pieces: Iterable[Piece]) -> int:
    return sum(piece.steps for piece in pieces)


def seconds_of(pieces: Iterable[Piece]) -> float:
    return sum(piece.seconds * piece.steps for piece in pieces)


def mean_time_in(pieces: Sequence[Piece], category: str) -> float:
    return sum(p.time_in(category) * p.steps for p in pieces) / (step_total(pieces) or 1)


def blocks_of(pieces: Sequence[Piece], most: int, least_steps: int) -> list[list[Piece]]:
    """Consecutive parts with about as many steps in each."""
    steps = step_total(pieces)
    count = max(1, min(most, steps // least_steps))
    before = itertools.accumulate((piece.steps for piece in pieces), initial=0)
    grouped = itertools.groupby(
        zip(before, pieces, strict=False), lambda pair: pair[0] * count // steps
    )
    return [[piece for _, piece in block] for _, block in grouped]


def _by_thread(pieces: Iterable[Piece], of_worker: bool) -> dict[int, list[Interval]]:
    intervals: dict[int, list[Interval]] = {}
    for piece in pieces:
        own = intervals.setdefault(schema.WORKER if of_worker else piece.step.thread, [])
        follows_at_once = own and abs(piece.start - own[-1][1]) < 10_000
        own.append((own.pop()[0] if follows_at_once else piece.start, piece.end))
    return intervals


def _of_main_route(pieces: list[Piece]) -> list[Piece]:
    """Steps are compared with each other, and a change in the mix of routes is no slowdown."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for piece in pieces:
        seconds[piece.step.route] += piece.net_seconds * piece.steps
    main = max(seconds, key=seconds.__getitem__)
    return [piece for piece in pieces if piece.step.route == main]


class Series:
    """Get it from `series_of`, which makes each process's only once."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.pieces = list(self._pieces())
        # The first step warms up, and so does one that compiles.
        self.warm = [piece for piece in self.pieces[1:] if not piece.step.times.compile]
        if len({piece.step.route for piece in self.warm}) > 1:
            self.warm = _of_main_route(self.warm)
        listed = step_total(self.pieces)
        self.has_every_step = (
            process.has_step_lists and listed >= _LEAST_LISTED * summary.step_count(process)
        )
        self._timelines: dict[int, Timeline] = {}

    def _pieces(self) -> Iterator[Piece]:
        trains, ordinary, reached = self.process.trains, None, 0
        for key, step in self.process.steps.items():
            is_among_the_skipped = step.is_only_a_span and self.process.has_step_lists
            if is_among_the_skipped or key in self.process.failed_steps:
                continue
            lead = step.gap if trains else sum(step.before)
            start = step.start - round(lead * 1e9)
            ordinary = ordinary if step.slow_reason and ordinary else step
            if step.skipped and reached:
                each = max(0.0, (start - reached) / 1e9) if trains else step.skipped_seconds
                yield Piece(key, step.skipped, reached, start, each / step.skipped, ordinary, False)
            yield Piece(key, 1, start, step.end, step.seconds + lead, step, True)
            reached = step.end

    def timeline(self, thread: int) -> Timeline:
        if thread not in self._timelines:
            stored = self.process.samples.get(thread, ())
            self._timelines[thread] = Timeline.loads(summary_format.unpack_samples(stored))
        return self._timelines[thread]

    @property
    def has_damaged_samples(self) -> bool:
        return any(self.timeline(thread).has_lost_a_part for thread in self.process.samples)

    def sampled(self, pieces: Iterable[Piece], of_worker: bool = False) -> Profile:
        """The seconds that were really sampled in these steps."""
        found: Profile = {}
        for thread, intervals in _by_thread(pieces, of_worker).items():
            for site, seconds in self.timeline(thread).profile(intervals).items():
                found[site] = found.get(site, 0.0) + seconds
        return found

    def sample_count(self, pieces: Iterable[Piece]) -> float:
        return sum(
            self.timeline(thread).count(own) for thread, own in _by_thread(pieces, False).items()
        )

    def profile(self, pieces: Sequence[Piece]) -> Profile:
        """The time of these steps by site. It is empty if no sample was taken in them."""
        return profiles.scaled_to(self.sampled(pieces), seconds_of(pieces))

    def profile_of_a_step(self, pieces: Sequence[Piece]) -> Profile:
        return profiles.scaled_to(
            self.sampled(pieces), seconds_of(pieces) / (step_total(pieces) or 1)
        )

    @functools.cached_property
    def loop(self) -> TrainingLoop:
        return TrainingLoop(self.sampled(self.pieces))

    @functools.cached_property
    def usual_tokens(self) -> float:
        return statistics.median_low([piece.step.tokens for piece in self.warm] or [0])

    def without(self, keys: Container[StepKey]) -> list[Piece]:
        """The warm steps, but for these."""
        return [piece for piece in self.warm if not (piece.is_listed and piece.key in keys)]

    def is_on_a_busy_machine(self, pieces: Sequence[Piece]) -> bool:
        return self.share_waiting_for_a_cpu(pieces) > _BUSY_MACHINE

    def share_waiting_for_a_cpu(self, pieces: Sequence[Piece]) -> float:
        waited = sum(piece.step.times.cpu_contention * piece.steps for piece in pieces)
        return float(waited / (seconds_of(pieces) or 1.0))


@caches.remember(8 * MOST_LOOKED_INTO)
def series_of(process: Process) -> Series:
    return Series(process)


def all_jobs_in(run: Run) -> list[list[Process]]:
    """The ranks of each attempt, which take their steps together, and other processes one by one."""
    jobs = []
    for processes in run.attempts.values():
        stepping = [process for process in processes if process.steps]
        ranks = [process for process in stepping if process.rank is not None]
        jobs += [ranks] if ranks else [[process] for process in stepping]
    return jobs


def jobs_in(run: Run) -> list[list[Process]]:
    """The few that took the most steps."""
    return sorted(all_jobs_in(run), key=lambda job: -len(job[0].steps))[:MOST_LOOKED_INTO]


def looked_into(run: Run) -> list[Series]:
    """The few processes whose steps and samples stand for the whole run."""
    processes = (process for job in jobs_in(run) for process in job)
    return list(map(series_of, itertools.islice(processes, MOST_LOOKED_INTO)))
