"""Steps that took far longer than usual, with the rank whose own work made them so.

Only durations are compared, never two hosts' clocks.
"""

import collections
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from .. import schema
from . import caches, host_waits
from .run import Process, Run, StepKey, StepTime, Times
from .slowdowns import Slowdown, slowdowns
from .step_series import all_jobs_in

_SLOW_FACTOR, _LEAST_EXCESS = 1.5, 0.005  # as the job judges a step
_SAMPLE = 200
_WAITS = ("collective", "compile_wait")
VAGUE = ("unknown", "collective", "cpu_contention")


class _Delay(NamedTuple):
    """How much longer than usual one rank took, from the end of one step to the end of the next."""

    process: Process
    step: StepTime
    total: float
    own: float  # without its waits
    reason: str


class _Usual:
    """The medians of one rank's steps."""

    def __init__(self, process: Process, slowdown: Slowdown | None) -> None:
        self.process, self._slowdown, every = process, slowdown, list(process.steps.values())
        steps = every[:: len(every) // _SAMPLE + 1]
        steps = [step for step in steps if not step.slow_reason] or steps
        self.seconds = statistics.median_low(
            step.seconds - step.times.compile_wait for step in steps
        )
        by_route = collections.defaultdict(list)
        for step in every if process.routes else ():
            by_route[step.route].append(step.seconds - step.times.compile_wait)
        self._by_route = {route: statistics.median_low(times) for route, times in by_route.items()}
        self.tokens = statistics.median_low(step.tokens for step in steps)
        self.gap = statistics.median_low(step.gap for step in steps)
        medians = map(statistics.median_low, zip(*(step.times for step in steps), strict=True))
        self.times = Times._make(medians)._replace(compile_wait=0.0)
        self.before = statistics.median_low(sum(step.before) for step in steps)
        is_blind = process.rank is not None and not any(step.times.collective for step in steps)
        may_wait = process.may_run_ahead or (
            is_blind and process.resource.get(schema.WORLD_SIZE, 1) > 1
        )
        self.period, keys = host_waits.period_and_steps(process) if may_wait else (0, [])
        # A step that waits for the device is compared with the others that do.
        self.waits = frozenset(keys)
        self.with_wait = statistics.median_low([process.steps[k].seconds for k in keys] or [0.0])

    def _expected(self, key: StepKey, step: StepTime) -> float:
        if key in self.waits:
            return self.with_wait
        size = max(1.0, step.tokens / self.tokens) if self.tokens else 1.0
        if self._slowdown:
            return size * (self._slowdown.level_at(key) - self.gap * self.process.trains)
        return size * (step.typical or self._by_route.get(step.route, self.seconds))

    def is_slow(self, key: StepKey, step: StepTime) -> bool:
        """The job does not judge the time before a step, nor know of waits and of a slowdown."""
        between = step.gap - self.gap if self.process.trains else sum(step.before) - self.before
        if not step.slow_reason and between < max(_LEAST_EXCESS, (self.seconds + self.gap) / 2):
            return False
        if key not in self.waits and not self._slowdown:
            return True
        seconds = (
            step.seconds + max(0.0, between) - step.times.cpu_contention * bool(self._slowdown)
        )
        return bool(seconds > _SLOW_FACTOR * self._expected(key, step) + _LEAST_EXCESS)

    def delay(self, key: StepKey, step: StepTime, has_peers: bool) -> _Delay:
        pairs = zip(Times._fields, step.times, step.before, self.times, strict=True)
        over = {name: inside + before - usual for name, inside, before, usual in pairs}
        over["input"] -= self.before
        # Without peers who wait, an unexplained gap is a server's idle time.
        is_work = has_peers or self.process.trains
        between = step.gap - self.gap if is_work else sum(step.before) - self.before
        total = step.seconds - self._expected(key, step) + max(0.0, between)
        own = total - sum(over.pop(name) for name in _WAITS)
        rest = step.slow_reason if step.slow_reason in ("extra_calls", "device") else "unknown"
        over[rest] = own - sum(max(0.0, time) for time in over.values())
        if over["cpu_contention"] < 0.75 * own:  # more work on a busy machine also waits more
            del over["cpu_contention"]
        reason = rest if step.slow_reason == "extra_calls" else max(over, key=over.__getitem__)
        if reason == "cpu_contention" and over[reason] < 10 * self.times.cpu_contention:
            own = 0.0  # no more than what a busy machine does to every step
        return _Delay(self.process, step, total, own, reason)


class Loss(NamedTuple):
    """What one step cost, and who caused it."""

    key: StepKey
    seconds: float
    trace_id: str
    waiting: frozenset[int | None]
    culprits: tuple[Process, ...]  # the one that lost most comes first


class Blame(NamedTuple):
    reason: str
    ranks: frozenset[int | None]  # none, unless it is sure


class SlowSteps(NamedTuple):
    losses: dict[Blame, list[Loss]]
    # If a host waits for its device in one step of `period`: that step's seconds, and the others'.
    period: int = 0
    with_wait: float = 0.0
    without_wait: float = 0.0


def _causes(delays: list[_Delay], lost: float) -> dict[str, list[_Delay]]:
    """By reason. A rank can wait in ways that are not measured, so `unknown` gives way to others."""
    most = max(delay.own for delay in delays)
    causes = collections.defaultdict(list)
    for delay in delays:
        if delay.own >= max(most / 2, lost / 3):
            causes[delay.reason].append(delay)
    if len(causes) > 1:
        causes.pop("unknown", None)
    if len(causes) > 1 and not any(d.step.times.collective for d in causes.get("device", ())):
        causes.pop("device", None)  # it may have waited in a collective that has no mark
    return causes


def _is_sure(reason: str, culprits: list[_Delay], delays: list[_Delay]) -> bool:
    """Whether the time is known not to be a wait, or what the whole machine was going through."""
    if reason not in (*VAGUE, "device") or len(delays) == 1:
        return True
    others = [delay for delay in delays if delay.process is not culprits[0].process]
    if reason == "cpu_contention":
        shared = max(delay.step.times.cpu_contention for delay in others)
        return len(culprits) == 1 and shared < culprits[0].own / 4
    return len(culprits) == 1 and _sees_its_waits(culprits[0].process)


def _sees_its_waits(process: Process) -> bool:
    return "collective" not in process.missing and not process.may_run_ahead


def _slow_keys(ranks: list[_Usual]) -> list[StepKey]:
    return sorted(
        {
            key
            for rank in ranks
            for key, step in rank.process.steps.items()
            if (step.slow_reason or step.gap > _LEAST_EXCESS) and rank.is_slow(key, step)
        }
    )


@caches.remember()
def slow_steps(run: Run) -> SlowSteps:
    jobs = [[_Usual(p, slowdowns(run).get(p)) for p in job] for job in all_jobs_in(run)]
    losses: dict[Blame, list[Loss]] = collections.defaultdict(list)
    for ranks in jobs:
        for blame, loss in _losses_of_job(ranks, run.rank_count):
            losses[blame].append(loss)
    waits = ((r.period, r.with_wait, r.seconds) for ranks in jobs for r in ranks if r.period)
    in_order = {blame: sorted(found, key=lambda loss: loss.key) for blame, found in losses.items()}
    return SlowSteps(in_order, *next(waits, (0, 0.0, 0.0)))


def _losses_of_job(ranks: list[_Usual], rank_count: int) -> Iterator[tuple[Blame, Loss]]:
    explained: dict[StepKey, float] = {}
    for key in _slow_keys(ranks):
        steps = [(rank, step) for rank in ranks if (step := rank.process.steps.get(key))]
        waited = any(step.slow_reason == "collective" for _, step in steps)
        delays = [
            rank.delay(key, step, waited)
            for rank, step in steps
            if key not in rank.process.failed_steps
        ]
        if len(delays) < len(steps):
            continue  # a wait for a dead peer is told with its death
        lost = max(delay.total for delay in delays)
        causes = _causes(delays, lost)
        # A rank that is slow after its last collective makes the others wait in their next step.
        # One whose host runs ahead may not feel it until its next sync.
        reach = max((rank.period for rank, _ in steps if key in rank.waits), default=0)
        earlier = (key._replace(number=key.number - n) for n in range(1, max(reach, 1) + 1))
        is_echo = any(explained.get(step, 0) > lost / 2 for step in earlier)
        is_vague = not causes or (
            causes.keys() == {"unknown"}
            and (reach or not _is_sure("unknown", causes["unknown"], delays))
        )
        if is_echo and is_vague:
            continue
        if not causes and waited and max(d.own for d in delays) < lost / 3:
            causes = {"collective": []}
        for reason, culprits in causes.items():
            explained[key] = lost
            if reason == "compile":
                continue  # compiles have findings of their own
            is_sure = bool(culprits) and _is_sure(reason, culprits, delays)
            if reason == "unknown" and len(delays) == 1 and rank_count > 1:
                is_sure = _sees_its_waits(culprits[0].process)
            is_sure = is_sure and not (reach and reason == "unknown")
            named = frozenset(delay.process.rank for delay in culprits if is_sure)
            waiting = (d.process.rank for d in delays if d.total - d.own > lost / 3)
            seconds = min(lost, max((delay.own for delay in culprits), default=lost))
            trace_id = next(filter(None, (d.step.trace_id for d in (*culprits, *delays))), "")
            processes = tuple(d.process for d in sorted(culprits, key=lambda delay: -delay.own))
            loss = Loss(key, seconds, trace_id, frozenset(waiting) - named, processes)
            yield Blame(reason, named), loss
