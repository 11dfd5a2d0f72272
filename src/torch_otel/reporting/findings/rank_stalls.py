"""Steps in which one rank's compile held up the others.

Only durations are compared, never two hosts' clocks.
"""

import collections
import statistics
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch_otel_exporters.records import Attributes

from ... import schema
from .. import host_waits, words
from ..run import Process, Row, Run, StepKey
from . import recompiles
from .common import Finding, RankRow, line_of

_LEAST_STALL = 0.01  # seconds
_SETTLED_AFTER = 20  # steps, before which a rank's own typical time still includes its warm-up
_AT_RUN_TIME = {
    "cuda_graph": "recorded a CUDA graph of",
    "autotune": "autotuned a kernel of",
    "triton": "compiled the Triton kernel",
}


class _Loss(NamedTuple):
    """The time that a waiting rank lost, and the step in which it lost it."""

    seconds: float
    step: StepKey


class _RankSteps:
    """One rank's exported steps, and the compiles in each."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.steps = process.steps
        self.compiles: dict[StepKey, list[Row]] = collections.defaultdict(list)
        for row in process.rows[schema.COMPILE]:
            if row.get(schema.STEP_NUMBER) is not None:
                self.compiles[process.step_key(row)].append(row)
        usual = [row.seconds for key, row in self.steps.items() if key not in self.compiles]
        self._period, self._waits = host_waits.period_and_steps(process)
        self._median = statistics.median_low(usual) if usual else 0.0

    def compile_seconds(self, key: StepKey) -> float:
        """With device time, less what the host did while the device still had work."""
        if self.process.has_device_time and key in self.steps:
            return float(self.steps[key].times.compile)
        return sum(row.seconds for row in self.compiles.get(key, ()))

    def loss_from(self, key: StepKey) -> tuple[float, StepKey]:
        """The excess of the step in which this rank would feel a peer's delay, and that step."""
        # NCCL only enqueues, so a rank may not wait until its next step, or its next sync.
        found = [(self.excess(at), at) for at in (key, key._replace(number=key.number + 1))]
        at = next((wait for wait in self._waits if wait >= key), None)
        if at and at[:2] == key[:2] and at.number < key.number + self._period:
            found = [(excess, step) for excess, step in found if step != at]
            found.append(
                (self.excess(at) - statistics.median_low(map(self.excess, self._waits)), at)
            )
        return max(found)

    def excess(self, key: StepKey) -> float:
        """How much longer than usual a step took, apart from this rank's own compiles."""
        step = self.steps.get(key)
        if step is None:
            return 0.0
        typical = self._median
        if key.number >= _SETTLED_AFTER or key.epoch > 0:
            typical = min(typical, step.typical or typical)
        return step.seconds - typical - self.compile_seconds(key)

    def own_delay(self, key: StepKey) -> float:
        """What is known to have kept this rank busy in a step, other than a compile."""
        step = self.steps.get(key)
        both = (step.times, step.before) if step else ()
        return sum(t.input + t.checkpoint + t.gc + t.profiler for t in both)

    def longest_wait(self, key: StepKey) -> tuple[float, str]:
        waits = self.process.waits_in(self.steps[key])
        return max(((wait.seconds, wait.operation) for wait in waits), default=(0.0, ""))


def _because(row: Row) -> str:
    if doing := _AT_RUN_TIME.get(row.get(schema.KIND)):
        return f"{doing} {row.function}"
    if not row.get(schema.RECOMPILE):
        return f"compiled {row.function} for the first time"
    changes = row.events_named(schema.CAUSE_EVENT)
    if len(changes) == 1 and _is_of_the_batch(changes[0]):
        old, new = changes[0][schema.CAUSE_OLD], changes[0][schema.CAUSE_NEW]
        return f"recompiled because a batch had {new} rows instead of {old}"
    return f"recompiled because {row.get(schema.CAUSE_DETAIL)}"


def _is_of_the_batch(change: Attributes) -> bool:
    is_a_first_size = (change.get(schema.CAUSE_ASPECT), change.get(schema.CAUSE_DIMENSION)) == (
        "size",
        0,
    )
    is_of_the_model = change.get(schema.CAUSE_ROLE) in (
        "attribute",
        "parameter",
        "instance",
        "state",
    )
    return (
        is_a_first_size
        and not is_of_the_model
        and {schema.CAUSE_OLD, schema.CAUSE_NEW} <= change.keys()
    )


def find_rank_stalls(run: Run) -> Iterator[Finding]:
    ranks = [_RankSteps(process) for process in run.processes if process.rank is not None]
    by_cause: dict[Hashable, list[Finding]] = collections.defaultdict(list)
    for key in sorted({key for rank in ranks for key in rank.compiles}):
        culprit = max(ranks, key=lambda rank: rank.compile_seconds(key))
        spent = culprit.compile_seconds(key)
        if any(rank.own_delay(key) > spent for rank in ranks if rank is not culprit):
            continue  # the others would have waited for that rank anyway
        lost: dict[_RankSteps, _Loss] = {}
        for peer in ranks:
            extra = spent - peer.compile_seconds(key)
            if peer.process.rank != culprit.process.rank and extra >= spent / 2 > 0:
                excess, at = peer.loss_from(key)
                if excess >= max(_LEAST_STALL, extra / 4):
                    lost[peer] = _Loss(min(excess, extra), at)
        if lost:
            compile = max(culprit.compiles[key], key=_precedence)
            by_cause[compile.function, compile.get(schema.CAUSE)].append(
                _stall(culprit, compile, key, lost)
            )
    return map(_joined, by_cause.values())


def _precedence(row: Row) -> tuple[bool, float]:
    return bool(row.get(schema.RECOMPILE)), row.seconds


def _joined(stalls: list[Finding]) -> Finding:
    """The worst of the stalls that one cause made, with the cost of all."""
    worst = max(stalls, key=lambda stall: stall.seconds)
    if len(stalls) > 1:
        worst.message += f" The same cause held up {words.count(len(stalls) - 1, 'more step')}."
        worst.details["stalls"] = [{"rank": s.rank, "step": s.details["step"]} for s in stalls]
        worst.details["total_seconds_lost"] = sum(s.details["total_seconds_lost"] for s in stalls)
        worst.seconds = sum(stall.seconds for stall in stalls)
        worst.spans = frozenset(span for stall in stalls for span in stall.spans)
    return worst


def _stall(
    culprit: _RankSteps, compile: Row, key: StepKey, lost: dict[_RankSteps, _Loss]
) -> Finding:
    worst = max(lost, key=lambda peer: lost[peer].seconds)
    seconds, at = lost[worst]
    waited, operation = worst.longest_wait(at)
    who, up_to = words.ranks(peer.process.rank for peer in lost), "up to " if len(lost) > 1 else ""
    effect = f"{who} lost {up_to}{words.duration(seconds)}"
    if waited >= seconds / 2 and operation != "unknown":
        effect = f"{who} waited {up_to}{words.duration(waited)} in {operation}"
        if waited > 2 * seconds:
            effect += f", of which the compile explains only {words.duration(seconds)}"
    message = f"In step {key.number}, rank {culprit.process.rank} {_because(compile)}; {effect}"
    if compile.get(schema.RECOMPILE):
        where = filter(None, (compile.get(schema.CAUSE_VARIABLE), compile.function))
        message += f" ({' in '.join(where)})"
    details = {
        "step": key.number,
        "location": line_of(compile),
        "cause": compile.get(schema.CAUSE),
        "function": compile.function,
        "waiting_ranks": sorted(peer.process.rank or 0 for peer in lost),
        "total_seconds_lost": sum(loss.seconds for loss in lost.values()),
    }
    fix = recompiles.fix_for([RankRow(culprit.process.rank, row) for row in culprit.compiles[key]])
    spans = frozenset(row.id for row in culprit.compiles[key])
    return Finding(
        "rank_stall", f"{message}.", seconds, culprit.process.rank, fix, details, spans, True
    )
