"""The ordinary step: how long it takes, and how its work and the start-up are divided."""

import collections
from collections.abc import Mapping

from .. import schema
from ..watchdog.samples import profiles
from . import routes, summary
from .run import Process, Run, Times
from .slow_groups import evaluation_steps
from .step_series import Piece, Series, looked_into, seconds_of, step_total, weighted_quantile

Seconds = dict[str, float]
_LEAST_SAMPLES = 10


def _durations(series: Series) -> list[tuple[float, float]]:
    """A short step that is listed stands for those that were skipped before it."""
    pieces = series.warm or series.pieces
    ordinary = step_total(piece for piece in pieces if not piece.step.slow_reason)
    unlisted = (
        0 if series.has_every_step else summary.step_count(series.process) - len(series.pieces)
    )
    weight = 1 + max(0, unlisted) / (ordinary or 1)
    return [(p.step.seconds, p.steps * (1 if p.step.slow_reason else weight)) for p in pieces]


def _tokens_per_second(series: Series) -> float:
    sized = [piece for piece in series.warm or series.pieces if piece.step.tokens]
    return sum(piece.step.tokens * piece.steps for piece in sized) / (seconds_of(sized) or 1.0)


def step_time(run: Run) -> Seconds | None:
    """Of all requests, or else without the first step and those that compiled.

    Tokens are summed over the ranks.
    """
    each = looked_into(run)
    durations = [pair for pairs in routes.durations(run).values() for pair in pairs]
    if sum(count for _, count in durations) < summary.steps_of_run(run) / 2:
        durations = [pair for series in each for pair in _durations(series)]
    if not durations:
        return None
    figures = {
        "median": weighted_quantile(durations, 0.5),
        "p95": weighted_quantile(durations, 0.95),
    }
    if rates := list(filter(None, map(_tokens_per_second, each))):
        sized = {
            process.rank
            for process in run.processes
            if any(s.tokens for s in process.steps.values())
        }
        figures["tokens_per_second"] = sum(rates) / len(rates) * len(sized)
    return figures


def by_category(pieces: list[Piece]) -> Seconds:
    """Inside the steps, with `work` for the rest."""
    seconds = {
        name: sum(getattr(piece.step.times, name) * piece.steps for piece in pieces)
        for name in Times._fields
    }
    whole = sum(piece.step.seconds * piece.steps for piece in pieces)
    return seconds | {"work": max(0.0, whole - sum(seconds.values()))}


def phases_of(series: Series, pieces: list[Piece]) -> Seconds:
    """Empty if the device did not time them, and too few samples were taken."""
    inside = [
        p._replace(start=p.step.start, seconds=p.step.seconds) if p.is_listed else p for p in pieces
    ]
    on_device = {
        name: sum(p.step.on_device[at] * p.steps for p in pieces if p.step.on_device)
        for at, name in enumerate(schema.DEVICE_PHASES)
    }
    has_samples = series.sample_count(inside) >= _LEAST_SAMPLES
    if not (has_samples or on_device["backward"]):
        return {}
    sampled = series.loop.by_phase(series.profile(inside)) if has_samples else {}
    return profiles.split_work(sampled, by_category(pieces), on_device)


def are_phases_on_device(run: Run) -> bool:
    return any(piece.step.on_device for series in looked_into(run) for piece in series.warm)


def _fitted(parts: Mapping[str, float], whole: float) -> Seconds:
    return {name: whole * seconds / sum(parts.values()) for name, seconds in parts.items()}


def phases(run: Run, work: float) -> Seconds | None:
    sums: Seconds = collections.defaultdict(float)
    for series in looked_into(run):
        evaluating = evaluation_steps(run, series.process)
        training = [
            piece for piece in series.pieces if not (piece.is_listed and piece.key in evaluating)
        ]
        for name, seconds in phases_of(series, training).items():
            sums[name] += seconds
    return _fitted(sums, work) if sum(sums.values()) else None


def sample_count(run: Run) -> int:
    return round(sum(series.sample_count(series.pieces) for series in looked_into(run)))


def startup_parts(process: Process) -> Seconds:
    rows = process.rows[schema.STARTUP][:1]
    return {name: sum(row.get(key, 0.0) for row in rows) for name, key in schema.STARTUP_IN.items()}


def startup(run: Run, whole: float) -> Seconds:
    each = [startup_parts(process) for process in next(iter(run.attempts.values()))]
    sums = {name: sum(parts[name] for parts in each) for name in schema.STARTUP_PARTS}
    return _fitted(sums if sum(sums.values()) else sums | {"other": 1.0}, whole)
