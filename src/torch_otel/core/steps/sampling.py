"""Which steps become spans, and how the ranks of a job share one trace."""

from __future__ import annotations

import collections
import hashlib
import sys
from typing import NamedTuple

SPAN_SECONDS = 80e-6  # the budget's price for a span: what one costs in an SDK provider
FIRST_STEPS = 20
# Keeping a step runs code that the model has pushed out of the caches, however few its spans are.
_STEP_SURCHARGE = 64
RECENT = 31
_SLOW_FACTOR, _SLOW_EXTRA_NS = 1.5, 5_000_000
ALWAYS_KEPT_NS = 2_000_000_000  # the courier may have logged these as long
_SLOW_STEPS_A_SECOND, _SLOW_STEPS_AT_ONCE = 1.0, 20
# For the detail of slow and failed steps, which is worth having even with no budget.
_LEAST_UNUSUAL_BUDGET, _UNUSUAL_SPANS_AT_ONCE = 0.002, 1000
_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


class Share(NamedTuple):
    """This rank's part of a step's trace."""

    group: int  # ranks in one group write to the same trace
    spans: int  # the most that this rank adds to it
    reports_detail: bool


def share_of_trace(rank: int, world_size: int, max_spans: int, detail_ranks: int) -> Share:
    """The first ranks split the trace, after one span has been set aside for every other."""
    detailed = min(detail_ranks, world_size, max(1, max_spans // 50))
    group_size = max(detailed, max_spans // 2)
    if rank >= detailed:
        return Share(rank // group_size, 1, False)
    others = min(world_size, group_size) - detailed
    return Share(0, (max_spans - others) // detailed, True)


class StepIds(NamedTuple):
    """Trace ids that every rank works out alike, without asking another."""

    high: int
    low: int

    @classmethod
    def of_run(
        cls, run_id: str, restart_count: int, session: int, group: int, start_id: str = ""
    ) -> StepIds:
        key = (repr((run_id, restart_count, session, group)) + start_id).encode(errors="replace")
        digest = hashlib.blake2b(key, digest_size=16).digest()
        return cls(int.from_bytes(digest[:8], "big"), int.from_bytes(digest[8:], "big"))

    def trace_id(self, epoch: int, number: int) -> int:
        # Multiplying by an odd number is one-to-one, and spreads the bits that samplers read.
        low = (self.low + number + (epoch << 40)) * _GOLDEN & _MASK
        return (self.high ^ low | 1) << 64 | low


class StepIdentity(NamedTuple):
    """What all steps of this rank have in common."""

    name: str
    ids: StepIds
    share: Share
    attributes: dict[str, object]


def is_chosen(number: int, epoch: int, stride: int) -> bool:
    """One step in `stride`, the same on every rank. A hash, as numbers may be multiples of anything."""
    return bool(stride) and not (hash((number, epoch)) >> 32) % stride


class Allowance:
    """A token bucket that may be overdrawn, since a step's cost is known only afterwards."""

    def __init__(self, per_second: float, most: float) -> None:
        self._per_second, self._most = per_second, most
        self._left, self._counted_at = most, 0

    def has_some(self, now: int, beyond: float = 0) -> bool:
        seconds, self._counted_at = (now - self._counted_at) / 1e9, now
        self._left = min(self._most, self._left + seconds * self._per_second)
        return self._left >= 1 + beyond

    def spend(self, amount: float) -> None:
        self._left -= amount


class StepSampler:
    """Keeps one routine step in `stride`, and a bounded number of slow ones.

    The stride is a power of two, so ranks with different strides agree on the sparser steps.
    """

    def __init__(self, budget: float) -> None:
        self.stride = 1
        self.typical = 0
        self.slow_from = sys.maxsize
        self.keep_from = ALWAYS_KEPT_NS
        self.recent: collections.deque[int] = collections.deque(maxlen=RECENT)
        self.review_at = 1
        self._recent_tokens: collections.deque[int] = collections.deque(maxlen=RECENT)
        self._budget, self._spans_per_step = budget, 1
        self._reviewed_count = self._reviewed_time = 0
        self._slow_steps = Allowance(_SLOW_STEPS_A_SECOND, _SLOW_STEPS_AT_ONCE)
        self._kept_slow: collections.deque[int] = collections.deque(maxlen=9)
        rate = max(budget, _LEAST_UNUSUAL_BUDGET) / SPAN_SECONDS
        self._unusual_spans = Allowance(rate, _UNUSUAL_SPANS_AT_ONCE)

    def size_of(self, tokens: int) -> float:
        """How many times the typical time a step with this many tokens may take."""
        self._recent_tokens.append(tokens)
        return max(1.0, tokens / sorted(self._recent_tokens)[(len(self._recent_tokens) - 1) // 2])

    def admit_slow(self, duration: int, now: int) -> bool:
        """Past the cap, a step is kept only if it stands out even among the slow ones."""
        if self._slow_steps.has_some(now):
            self._slow_steps.spend(1)
        elif self._budget < 1 and duration < min(
            ALWAYS_KEPT_NS, 2 * sorted(self._kept_slow)[len(self._kept_slow) // 2]
        ):
            return False
        self._kept_slow.append(duration)
        return True

    def admit_unusual_detail(self, now: int) -> bool:
        return self._budget >= 1 or self._unusual_spans.has_some(now)

    def charge(self, spans: int, is_unusual: bool) -> None:
        """A step has been exported with its detail."""
        if is_unusual:
            self._unusual_spans.spend(spans + _STEP_SURCHARGE)
        else:
            self._spans_per_step = spans

    def note(self, duration: int, count: int, now: int) -> None:
        """The step that makes `count` has been judged."""
        self.recent.append(duration)
        if count >= self.review_at:
            self._review(count, now)

    def _review(self, count: int, now: int) -> None:
        """Bring the typical time and the stride up to date after `count` steps."""
        ordered = sorted(self.recent)
        self.typical = ordered[(len(ordered) - 1) // 2]
        if len(ordered) >= 3:
            self.slow_from = int(max(self.typical * _SLOW_FACTOR, self.typical + _SLOW_EXTRA_NS))
            self.keep_from = min(self.slow_from, ALWAYS_KEPT_NS)
        steps = count - self._reviewed_count
        # The time between steps includes a server's idle time, but one pause must not count.
        period = (now - self._reviewed_time) / max(steps, 1) / 1e9
        if count < 2 * FIRST_STEPS:
            period = self.typical / 1e9
        self._reviewed_count, self._reviewed_time = count, now
        # Short steps are reviewed about twice a second, or the review itself would show.
        period = max(period, 1e-6)
        interval = 1 if count < 2 * FIRST_STEPS else min(max(int(0.5 / period), 8), 128)
        self.review_at = count + interval
        if self._budget >= 1:
            self.stride = 1
        elif self._budget <= 0:
            self.stride = 0
        else:
            price = (self._spans_per_step + _STEP_SURCHARGE) * SPAN_SECONDS
            self.stride = 1 << int(price / (self._budget * period)).bit_length()
