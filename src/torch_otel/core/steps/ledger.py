"""Where each step's time went, and why a slow one was slow. Times are nanoseconds."""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Iterable, Mapping

from torch_otel_exporters.records import Attributes

from ... import schema
from ..._torch.recorder import DeviceStep, StepTimes
from ..tracing.meters import Meters
from .sampling import RECENT, StepSampler
from .step import Step
from .step_lists import LISTED_EVERY, Entry, StepLists, take_all, thread_label

_NOT_MEASURED = StepTimes()
_MEASURED_AS = [name for name in StepTimes._fields if name in schema.CATEGORIES]  # its first
_NO_TIME_IN_ANY: Attributes = dict.fromkeys(schema.TIME_IN.values(), 0.0)
_LEAST_COMPILE_WAIT = 20_000_000
_UNMARKED = _MEASURED_AS[1:]


def _median(values: Iterable[int]) -> int:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2] if ordered else 0


def _gap(last_end: int, start: int) -> int:
    return start - last_end if 0 < last_end < start else 0


def _shrunk(times: Mapping[str, int], most: int) -> dict[str, int]:
    """Scaled down alike, so that they sum to `most` or less."""
    total = sum(times.values())
    share = max(most, 0) / total if total > max(most, 0) else 1
    return {name: int(time * share) for name, time in times.items()}


class Ledger:
    """Settles the steps of one rank, and hands their totals to the metrics.

    A short step in which nothing was measured is only a duration, which is all work.
    """

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self.clear()

    def clear(self) -> None:
        # The steps that are not in the metrics yet.
        self.unmeasured: list[int] = []
        self._entries: list[Entry] = []
        self._gaps = self._tokens = 0  # the time between those steps, and their size
        self.between_steps: dict[tuple[int, str], int] = {}  # by thread and category
        self._latest = _NOT_MEASURED
        self.is_in_device_time = False
        self._recent: collections.deque[Entry] = collections.deque(maxlen=RECENT)
        self.lists = StepLists()
        self._lock = threading.RLock()

    def claim_time_between(self, step: Step) -> None:
        """An automatic step is backdated to the end of the last, so nothing lies between them."""
        between, self.between_steps = self.between_steps, {}
        own = {name: time for (thread, name), time in between.items() if thread == step.thread}
        if step.is_automatic:
            step.times = own
        else:
            step.times_before = own

    def settle(
        self,
        step: Step,
        duration: int,
        last_end: int,
        measured: StepTimes | None,
        sampler: StepSampler,
    ) -> None:
        """Complete the step's `times`, and give it a `slow_reason` if it was slow."""
        if step.follows_set_up and measured:  # these readings began with the set-up
            fetching, collecting, delay = (
                min(time, 0) for time in (measured.input, measured.gc, measured.cpu_contention)
            )
            measured = measured._replace(input=fetching, gc=collecting, cpu_contention=delay)
        self._tokens += step.tokens
        if step.on_device:
            self._settle_on_device(step, step.on_device, measured, sampler)
            return
        gap = _gap(last_end, step.start_time)
        is_of_note = duration >= sampler.keep_from or gap > LISTED_EVERY or step.error is not None
        is_eventful = (
            measured or is_of_note or step.times or step.times_before or step.beside_compile
        )
        if is_eventful or self.lists.is_due(step.number, step.epoch):
            times, before = self._host_times(
                step.times, step.times_before, measured, bool(last_end)
            )
            self._enter(step, step.start_time, duration, gap, times, before, measured, sampler)
        else:
            self.unmeasured.append(duration)
            self.lists.skip(duration)
            self._gaps += gap
            step.own_time_before = gap

    def _settle_on_device(
        self, step: Step, timed: DeviceStep, measured: StepTimes | None, sampler: StepSampler
    ) -> None:
        """The same in the device's time. What the host did costs only while the device ran dry."""
        _, start, duration, gap, starved_before, fetching, paused, _, exposed, queued, *_ = timed
        on_host, before = self._host_times(step.times, step.times_before, measured, True)
        times = {"collective": exposed} if exposed else {}
        if on_host:
            times |= _shrunk(step.times, paused)
            times["input"] = times.get("input", 0) + fetching
            # The rest have no marks, so they count only where the device may have been idle.
            unmarked = {name: on_host[name] for name in _UNMARKED if name in on_host}
            if "collective" in unmarked:  # a wait on the host may have had marks around it too
                unmarked["collective"] = max(0, unmarked["collective"] - exposed)
            room = duration - queued - sum(times.values())
            for name, time in _shrunk(unmarked, room).items():
                times[name] = times.get(name, 0) + time
        before = before and _shrunk(before, starved_before)
        start += step.clock_offset
        self._enter(step, start, duration, gap, times, before, measured, sampler)

    def _host_times(
        self,
        timed: Mapping[str, int],
        before: Mapping[str, int],
        measured: StepTimes | None,
        follows_a_step: bool,
    ) -> tuple[dict[str, int], Mapping[str, int]]:
        times = dict(timed)
        if measured is None:
            return times, before
        self._latest = measured
        if measured.input > 0:
            times["input"] = times.get("input", 0) + measured.input
        if measured.gc > 0:
            times["gc"] = measured.gc
        # The delay may lie inside those categories, so only what cannot is counted.
        delay = measured.cpu_contention - sum(times.values())
        if measured.collective > 0:
            times["collective"] = measured.collective
        if delay > 0:
            times["cpu_contention"] = delay
        if measured.input_before and follows_a_step:
            before = {**before, "input": before.get("input", 0) + measured.input_before}
        if measured.collective_before > 0 and follows_a_step:
            before = {**before, "collective": measured.collective_before}
        return times, before

    def _enter(
        self,
        step: Step,
        start: int,
        duration: int,
        gap: int,
        times: dict[str, int],
        before: Mapping[str, int],
        measured: StepTimes | None,
        sampler: StepSampler,
    ) -> None:
        """Cuts `times` down to the duration, and `before` to the gap."""
        if before and sum(before.values()) > gap and "collective" in before:
            others = sum(before.values()) - before["collective"]
            before = {**before, "collective": max(0, gap - others)}
        measured = measured or _NOT_MEASURED
        if times and sum(times.values()) > duration:
            left = duration
            for category, time in times.items():
                times[category] = min(time, left)
                left -= times[category]
        reason = ""
        if step.beside_compile and _add_wait_for_compile(step, duration, times, sampler):
            reason = "compile_wait"
        elif duration >= sampler.slow_from * step.size * step.spread:
            typical = int(sampler.typical * step.size)
            queued = step.on_device.queued if step.on_device else 0
            reason = self._explain(times, duration, typical, measured, queued)
        fields = (step.epoch, step.number, start, duration, gap, times, before, reason)
        more = measured, step.on_device, step.tokens, step.thread, step.route
        entry: Entry = tuple.__new__(Entry, fields + more)
        self._recent.append(entry)
        self._entries.append(entry)
        is_of_note = reason or gap > LISTED_EVERY or "checkpoint" in times
        if is_of_note or self.lists.is_due(step.number, step.epoch):
            self.lists.add(entry)
        else:
            self.lists.skip(duration)
        step.times, step.slow_reason = times, reason
        if gap:
            self._gaps += max(0, gap - sum(before.values()))
            step.own_time_before = gap - sum(before.get(name, 0) for name in schema.NOT_OWN_WORK)

    def _explain(
        self, times: dict[str, int], duration: int, typical: int, own: StepTimes, queued: int
    ) -> str:
        recent = [entry for entry in list(self._recent) if not entry.slow_reason]
        usual = (
            StepTimes._make(map(_median, zip(*(e.measured for e in recent), strict=True)))
            if recent
            else own
        )
        usual_times = {name: _median(e.times.get(name, 0) for e in recent) for name in times}
        over = {name: max(0, time - usual_times[name]) for name, time in times.items()}
        rest = duration - typical - sum(over.values())
        growth = own.calls / max(usual.calls, 1)
        if growth >= 2 and (growth - 1) * typical >= rest / 2:
            # More calls bring their own share of what every call has.
            rest += over.pop("cpu_contention", 0)
            for name in over.keys() & {"input", "collective"}:
                share = min(over[name], int((growth - 1) * usual_times[name] * 2))
                over[name], rest = over[name] - share, rest + share
            over["extra_calls"] = rest
        elif queued - _median(e.on_device.queued for e in recent if e.on_device) > rest / 2 > 0:
            over["device"] = rest
        else:
            asleep = own.asleep - usual.asleep - sum(over.values()) + over.get("cpu_contention", 0)
            if (waited := min(rest, asleep, _longest_gil_wait(own, usual))) > rest / 2 > 0:
                times["cpu_contention"] = times.get("cpu_contention", 0) + waited
                over["cpu_contention"], rest = over.get("cpu_contention", 0) + waited, rest - waited
            over["unknown"] = rest
        return max(over, key=over.__getitem__)

    @property
    def missing(self) -> list[str]:
        latest = self._latest
        # An nccl range ends at the enqueue, and the host may wait anywhere later.
        if latest.uses_nccl and not self.is_in_device_time:
            latest = latest._replace(collective=-1)
        return [name for name, time in zip(_MEASURED_AS, latest, strict=False) if time < 0]

    def attributes(self, step: Step) -> Attributes:
        missing, times, slow_reason = self.missing, step.times, step.slow_reason
        facts = _NO_TIME_IN_ANY.copy()
        for name in missing:
            del facts[schema.TIME_IN[name]]
        for category, time in times.items():
            facts[f"{schema.STEP_TIME}.{category}"] = time / 1e9
        if missing:
            facts[schema.STEP_MISSING] = missing
        facts[schema.STEP_OWN_BEFORE] = max(0, step.own_time_before) / 1e9
        if slow_reason:
            facts[schema.STEP_SLOW_REASON] = slow_reason
            if thread := thread_label(step.thread):
                facts[schema.STEP_THREAD] = thread
        if step.route:
            facts[schema.STEP_ROUTE] = step.route
        if step.tokens:
            facts[schema.STEP_TOKENS] = step.tokens
        return facts

    def count(self) -> None:
        """Move the steps that have ended into the metrics."""
        with self._lock:
            unmeasured, entries = take_all(self.unmeasured), take_all(self._entries)
            gaps, tokens = self._gaps, self._tokens
            self._gaps -= gaps
            self._tokens -= tokens
        if tokens:
            self._meters.add(schema.TOKENS, tokens)
        if durations := [time / 1e9 for time in unmeasured + [e.duration for e in entries]]:
            self._add_totals(entries, sum(durations))
            self._meters.record(schema.STEP_DURATION, durations)
            self._meters.add(schema.BETWEEN_STEPS, gaps / 1e9, "unknown")

    def _add_totals(self, entries: list[Entry], seconds: float) -> None:
        totals = dict.fromkeys(schema.CATEGORIES, 0)
        for entry in entries:
            for category, time in entry.times.items():
                totals[category] = totals.get(category, 0) + time
            for category, time in entry.times_before.items():
                self._meters.add(schema.BETWEEN_STEPS, time / 1e9, category)
            if entry.slow_reason:
                self._meters.add(schema.SLOW_STEPS, 1, entry.slow_reason)
        missing = self.missing
        for category, time in totals.items():
            if time or category not in missing:  # a rate needs the series before its first event
                self._meters.add(schema.STEP_SECONDS, time / 1e9, category)
        self._meters.add(
            schema.STEP_SECONDS, max(0.0, seconds - sum(totals.values()) / 1e9), "work"
        )


def _add_wait_for_compile(
    step: Step, duration: int, times: dict[str, int], sampler: StepSampler
) -> bool:
    """True if the step was slow, and a compile elsewhere in the process explains most of that."""
    is_known = sampler.slow_from < sys.maxsize
    if is_known and duration < sampler.slow_from * step.size:
        return False
    usual = int(sampler.typical * step.size) if is_known else step.without_compiles(duration)
    # An event loop's thread also collects and waits for a CPU while another of its tasks compiles.
    shared = ("compile_wait", "cpu_contention", "gc")
    excess = duration - usual - sum(time for name, time in times.items() if name not in shared)
    waited = min(step.beside_compile, excess)
    if waited < max(_LEAST_COMPILE_WAIT, (duration - usual) / 2):
        return False
    others = {name: times.pop(name) for name in shared[1:] if name in times}
    times["compile_wait"] = max(waited, times.get("compile_wait", 0))
    times |= _shrunk(others, duration - sum(times.values()))
    return True


def _longest_gil_wait(own: StepTimes, usual: StepTimes) -> int:
    """A thread that waits for the GIL wakes once in each switch interval, while another runs.

    On a busy machine, the thread that holds the GIL may get only a quarter of a core.
    """
    by_wakeups = (own.wakeups - usual.wakeups) * sys.getswitchinterval() * 1e9
    return min(int(by_wakeups), 4 * (own.other_threads_cpu - usual.other_threads_cpu))
