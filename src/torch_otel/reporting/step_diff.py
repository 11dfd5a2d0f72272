"""How the steps of two runs differ: in time, and in which phase, category and line."""

import collections
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from ..watchdog.samples import profiles
from . import lines, step_time
from .run import Run, StepKey, Times
from .slow_groups import evaluation_steps
from .step_series import (
    AVOIDABLE,
    Piece,
    blocks_of,
    jobs_in,
    series_of,
    step_total,
    weighted_quantile,
)

_LEAST_STEPS, _BLOCKS = 5, 10
_LEAST_CHANGE = 20e-6  # seconds
# Two runs of one program differ by more than either shows by itself. So where no category and no
# line explains a change, the threshold is this many times higher, and again on a busy machine.
_NOISE_WITHOUT_A_CAUSE = 3
_LEAST_SHIFT, _MOST_LINES = 0.15, 3  # as a share of the whole change
_LEAST_REPEATS = 3
# As a share of it. A disk's speed varies, so waits that take twice as long are still within doubt.
_ERROR_OF_A_RECURRING_COST = 1 / 6
_NOT_COMPARED = ("compile", "compile_wait", "cpu_contention", "profiler")


class Estimate(NamedTuple):
    seconds: float
    error: float  # its standard error


class Shift(NamedTuple):
    """Mean seconds in a step."""

    kind: str  # "phase", "category" or "line"
    name: str
    before: float | None  # None if that run's steps were too quick to be sampled
    after: float | None

    @property
    def change(self) -> float:
        return (self.after or 0.0) - (self.before or 0.0)


class Steps:
    """A run's steps without warm-up, evaluation, and waits for a CPU. Those with tokens count by size."""

    def __init__(self, run: Run) -> None:
        self._series = series = series_of(jobs_in(run)[0][0])
        self._pieces = series.without(evaluation_steps(run, series.process))
        self.count = step_total(self._pieces)
        self.tokens = sum(piece.step.tokens * piece.steps for piece in self._pieces) / (
            self.count or 1
        )
        self.is_on_busy_machine = series.is_on_a_busy_machine(self._pieces)
        self.runs_ahead, self.has_every_step = series.process.may_run_ahead, series.has_every_step

    @classmethod
    def of(cls, run: Run) -> "Steps | None":
        steps = cls(run) if jobs_in(run) else None
        return steps if steps and steps.count >= _LEAST_STEPS else None

    def _recurring_costs(self) -> dict[StepKey, float]:
        """The usual price of each rare wait that comes back, such as a checkpoint or an epoch's start."""
        step = weighted_quantile(((p.net_seconds, p.steps) for p in self._pieces), 0.5)
        costs: dict[StepKey, float] = collections.defaultdict(float)
        for category in AVOIDABLE:
            paying = [p for p in self._pieces if p.is_listed and p.time_in(category) > step]
            if len(paying) >= _LEAST_REPEATS:
                usual = statistics.median(piece.time_in(category) for piece in paying)
                for piece in paying:
                    costs[piece.key] += usual
        return costs

    def estimate(self, is_mean: bool) -> Estimate:
        whole = self._estimate_without({}, is_mean)
        if not (is_mean and (recurring := self._recurring_costs())):
            return whole
        # A few long waits look like noise. If they recur, only their length is in doubt.
        doubt = _ERROR_OF_A_RECURRING_COST * sum(recurring.values()) / self.count
        error = math.hypot(self._estimate_without(recurring, is_mean).error, doubt)
        return whole._replace(error=min(whole.error, error))

    def _estimate_without(self, costs: Mapping[StepKey, float], is_mean: bool) -> Estimate:
        def of(pieces: list[Piece]) -> float:
            values = [(p.net_seconds - costs.get(p.key, 0) * p.is_listed, p.steps) for p in pieces]
            mean = sum(value * steps for value, steps in values) / step_total(pieces)
            return mean if is_mean else weighted_quantile(values, 0.5)

        # Steps are dealt out in turn, so that a trend does not count as noise.
        blocks = blocks_of(self._pieces, _BLOCKS * _BLOCKS, 1)
        dealt = [[p for block in blocks[turn::_BLOCKS] for p in block] for turn in range(_BLOCKS)]
        each = [of(pieces) for pieces in dealt if pieces]
        in_order = [of(pieces) for pieces in blocks_of(self._pieces, _BLOCKS, 1)]
        spread = min(statistics.pstdev(each), statistics.pstdev(in_order))
        return Estimate(of(self._pieces), spread / len(each) ** 0.5)

    def parts(self) -> dict[tuple[str, str], float]:
        """Seconds by kind and name. Phases and lines are there only if stacks were sampled."""
        series, pieces = self._series, self._pieces
        found = {
            ("phase", name): time for name, time in step_time.phases_of(series, pieces).items()
        }
        own = profiles.only(
            series.profile(pieces), lambda site: lines.is_own_work(site) or site.activity == "input"
        )
        for cause in lines.causes_in(series, own) if found else ():
            found["line", lines.where(cause.site).removeprefix("at ")] = cause.seconds
        for name in (name for name in Times._fields if name not in _NOT_COMPARED):
            found["category", name] = sum(piece.time_in(name) * piece.steps for piece in pieces)
        return {key: seconds / self.count for key, seconds in found.items()}


def shifts(old: Steps, new: Steps) -> list[Shift]:
    """The parts that explain the change in the mean step. Only in the same code is a line the same."""
    means = old.estimate(True).seconds, new.estimate(True).seconds
    sides, change = (old.parts(), new.parts()), means[1] - means[0]
    are_sampled = [("phase", "other") in parts for parts in sides]
    before, after = (0.0 if is_sampled else None for is_sampled in are_sampled)
    found = [
        Shift(*key, sides[0].get(key, before), sides[1].get(key, after))
        for key in sides[0] | sides[1]
    ]
    found = [shift for shift in found if change and shift.change / change >= _LEAST_SHIFT]
    found.sort(key=lambda shift: -abs(shift.change))
    # A run that has no samples can be left out of the account only if its whole step is small.
    are_known = all(
        sampled or mean < abs(change) / 4 for sampled, mean in zip(are_sampled, means, strict=True)
    )
    kinds = ("phase", "category", "line") if are_known else ("category",)
    return [shift for kind in kinds for shift in [s for s in found if s.kind == kind][:_MOST_LINES]]


def verdict(old: Steps, new: Steps, is_mean: bool, percent: float) -> tuple[float, float, int]:
    """Both times, and 1 if steps are slower beyond doubt, -1 if they are faster, or else 0."""
    before, after = old.estimate(is_mean), new.estimate(is_mean)
    size = new.tokens / old.tokens if old.tokens and new.tokens else 1.0
    expected = before.seconds * size
    change = after.seconds - expected
    explained = (abs(s.change) for s in shifts(old, new) if s.kind != "phase")
    if max(explained, default=0.0) < abs(change) / 2:
        percent *= _NOISE_WITHOUT_A_CAUSE ** (
            1 + (old.is_on_busy_machine or new.is_on_busy_machine)
        )
    doubt = 3 * ((before.error * size) ** 2 + after.error**2) ** 0.5
    is_clear = abs(change) > max(doubt, _LEAST_CHANGE, min(expected, after.seconds) * percent / 100)
    return before.seconds, after.seconds, is_clear * (1 if change > 0 else -1)
