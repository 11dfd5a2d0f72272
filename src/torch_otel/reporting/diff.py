"""What got worse between two runs."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import schema
from . import payback, step_diff, summary
from .run import Run
from .step_diff import Shift, Steps
from .summary import Function, Timing

# Below these, two runs of one program differ by chance.
_LEAST_CALL_CHANGE, _LEAST_COMPILE_CHANGE, _LEAST_SAMPLES = 2e-6, 5.0, 10
_NOISE_WITHOUT_A_CAUSE = 5  # times the threshold, if guards, inputs and torch are all unchanged
_TIMES_OF_A_CALL = ("lookup time", "pre-graph time")
_PAID_FOR_BY_SPEED = ("compile time", "guards", *_TIMES_OF_A_CALL)


class Thresholds(NamedTuple):
    """The growth to allow: in percent for times and guards, and as a number for the rest."""

    step_time: float = 10
    compile_time: float = 50
    lookup_time: float = 20
    pregraph_time: float = 20
    guards: float = 20
    recompiles: float = 0
    graph_breaks: float = 0


class Change(NamedTuple):
    """One measure in both runs."""

    function: str | None  # None for the whole run
    measure: str
    before: float
    after: float
    is_regression: bool


class KeyChange(NamedTuple):
    """The parts of a function's FX graph cache key that differ between the runs."""

    function: str
    parts: list[str]


def _grew(before: float, after: float, percent: float, least: float = 0.0) -> bool:
    return after > before * (1 + percent / 100) and after - before > least


def _slower(before: Timing, after: Timing, percent: float, has_cause: bool) -> bool:
    """The fastest call must have slowed too: a busy machine moves the mean, and rarely that."""
    if min(before.samples, after.samples) < _LEAST_SAMPLES:
        return False
    percent *= 1 if has_cause else _NOISE_WITHOUT_A_CAUSE
    pairs = ((before.mean, after.mean), (before.least, after.least))
    return all(_grew(old or 0, new or 0, percent, _LEAST_CALL_CHANGE) for old, new in pairs)


def _function_changes(
    old: Function, new: Function, ranks: tuple[int, int], limits: Thresholds, torch_changed: bool
) -> Iterator[Change]:
    repeats = (
        (old.recompiles - old.expected_recompiles) / ranks[0],
        (new.recompiles - new.expected_recompiles) / ranks[1],
    )
    yield Change(new.name, "recompiles", *repeats, repeats[1] > repeats[0] + limits.recompiles)
    breaks = len(old.graph_breaks), len(new.graph_breaks)
    yield Change(new.name, "graph breaks", *breaks, breaks[1] > breaks[0] + limits.graph_breaks)
    fell_back = new.eager_calls > 0 and old.eager_calls == 0
    yield Change(new.name, "eager calls", old.eager_calls, new.eager_calls, fell_back)
    more_guards = old.guards > 0 and _grew(old.guards, new.guards, limits.guards)
    yield Change(new.name, "guards", old.guards, new.guards, more_guards)
    guards_changed = new.guards != old.guards or new.compiles != old.compiles
    old_inputs, new_inputs = (f.largest_entry.get(schema.INPUT_COUNT, 0) for f in (old, new))
    inputs_changed = old_inputs != new_inputs
    for measure, before, after, percent, has_cause in (
        ("lookup time", old.lookup, new.lookup, limits.lookup_time, guards_changed),
        ("pre-graph time", old.pregraph, new.pregraph, limits.pregraph_time, inputs_changed),
    ):
        if before.mean is not None and after.mean is not None:
            slower = _slower(before, after, percent, has_cause or torch_changed)
            yield Change(new.name, measure, before.mean, after.mean, slower)


def compare(before: Run, after: Run, limits: Thresholds) -> tuple[list[Change], list[Shift]]:
    """Step time comes first. What a compile costs is no regression if it has made steps faster."""
    changes, old, new = _compile_changes(before, after, limits), Steps.of(before), Steps.of(after)
    if not (old and new):
        return changes, []
    # A host that runs ahead waits in only some steps, and a sample of steps favours the slow ones.
    measures = {"step time": old.runs_ahead or new.runs_ahead}
    if old.has_every_step and new.has_every_step and not measures["step time"]:
        measures["mean step time"] = True
    verdicts = {
        name: step_diff.verdict(old, new, is_mean, limits.step_time)
        for name, is_mean in measures.items()
    }
    signs = [sign for _, _, sign in verdicts.values()]
    # A lower mean makes the whole run shorter, even if the typical step has taken on some work.
    is_faster = signs[-1] < 0 or (min(signs) < 0 and max(signs) <= 0)
    steps = [
        Change(None, name, was, now, sign > 0 and not is_faster)
        for name, (was, now, sign) in verdicts.items()
    ]
    # The mean is shown only if it says something that the median does not.
    steps = steps if signs[-1] and signs[-1] != signs[0] else steps[:1]
    forgiven: tuple[str, ...] = _PAID_FOR_BY_SPEED if is_faster else ()
    forgiven = forgiven or (_TIMES_OF_A_CALL if new.is_on_busy_machine else ())
    changes = [c._replace(is_regression=False) if c.measure in forgiven else c for c in changes]
    return steps + changes, step_diff.shifts(old, new) if any(signs) else []


def _compile_changes(before: Run, after: Run, limits: Thresholds) -> list[Change]:
    old, new = summary.functions(before), summary.functions(after)
    ranks = before.rank_count, after.rank_count
    old_seconds = sum(function.compile_seconds for function in old.values()) / ranks[0]
    new_seconds = sum(function.compile_seconds for function in new.values()) / ranks[1]
    slower = _grew(old_seconds, new_seconds, limits.compile_time, _LEAST_COMPILE_CHANGE)
    changes = [Change(None, "compile time", old_seconds, new_seconds, slower)]
    versions = {run.processes[0].resource.get(schema.TORCH_VERSION) for run in (before, after)}
    for name in {**new, **old}:
        sides = old.get(name) or Function(name), new.get(name) or Function(name)
        changes += _function_changes(*sides, ranks, limits, len(versions) > 1)
    return [change for change in changes if change.before or change.after]


def whether_compiling_pays(before: Run, after: Run, limits: Thresholds) -> str | None:
    """Known only if just one of the two runs compiles, and both have steps."""
    eager, compiled = sorted((before, after), key=payback.compile_seconds)
    old, new = Steps.of(eager), Steps.of(compiled)
    if payback.compile_seconds(eager) or not (payback.compile_seconds(compiled) and old and new):
        return None
    was, now, sign = step_diff.verdict(old, new, old.runs_ahead or new.runs_ahead, limits.step_time)
    return payback.sentence(was, now, sign, payback.compile_seconds(compiled), "step")


def changed_keys(before: Run, after: Run) -> list[KeyChange]:
    old, new = (summary.graph_keys(run.processes[0]) for run in (before, after))
    found = {
        (name.function, tuple(summary.differing_parts(old.get(name, {}), event)))
        for name, event in new.items()
    }
    return [KeyChange(function, list(parts)) for function, parts in sorted(found) if parts]
