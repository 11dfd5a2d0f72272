"""The recorder for machines without a compiler: regions, pre-graph time and counts, in Python.

Dynamo's bytecode keeps the token from `pregraph_enter` in a local variable until the frame
returns, so the token's death marks the end of the region.

A signal handler's exception would be lost in a finalizer, and would make torch (2.8 to 2.13) abort
in its lookup hook. So those two run built-in functions only, which add to a log of the thread's.
The log is read later, many entries at a time. An entry is one of:

    True or False                         a lookup that hit or missed
    (region, code, caller, origin, time)  a region starts, in `code`, called from `caller`
    a time                                its pre-graph bytecode ends
    (time, running caller)                a token has died
"""

import collections
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .. import safety
from . import profiler, untraced
from .assumptions import class_attribute
from .fallback_readings import Readings
from .patches import Patches
from .recorder import (
    BUCKETS,
    FIRST_CALLS,
    MAX_LOOSE,
    NO_LOOKUP,
    PER_STEP,
    Call,
    Counts,
    Durations,
    Fold,
    LastRun,
    StepEvents,
    StepTimes,
    Wiring,
)

_getframe = sys._getframe
_LONGEST_LOG = 256
# What tells a caller apart. From Python 3.12, sys._getframe() reads an unset field if C code calls it
# while a frame is cleared, and can crash. So there a caller is known only by its module.
_BY_MODULE = sys.version_info >= (3, 12)
_mark_of = operator.attrgetter("f_globals" if _BY_MODULE else "f_code")


class _Region:
    """A cache entry, and its counts since they were last taken."""

    def __init__(self, slot: int, compile_id: str, ends_step: bool = False) -> None:
        self.slot, self.id, self.ends_step = slot, compile_id, ends_step
        self.runs = 0
        self.watched: list[tuple[weakref.ref[type], str]] | None = None
        self.last_run = LastRun([], -1)
        self.clear()

    def clear(self) -> None:
        self.calls = self.hits = self.eager = self.self_time = self.pregraph_time = 0
        self.least = sys.maxsize
        self.buckets = [0] * 64

    def take_counts(self) -> Counts:
        buckets = [*self.buckets[: BUCKETS - 1], sum(self.buckets[BUCKETS - 1 :])]
        pregraph = Durations(self.pregraph_time, self.least, buckets) if any(buckets) else None
        counts = Counts(
            self.slot, self.calls, self.hits, self.eager, self.self_time, None, pregraph
        )
        self.clear()
        return counts


class _Token:
    """What a compiled frame holds. Each recorder derives a class with a finalizer from it."""

    profiler_range: Any = None

    @untraced.mark
    def __exit__(self, *_: object) -> None:
        # Torch's own exit function calls this too, if uninstrument() came in between.
        if self.profiler_range is not None:
            self.profiler_range.__exit__(None, None, None)


class _Origin(NamedTuple):
    """Where a run that may become a span belongs."""

    context: Any
    step: int
    is_first: bool


class _Thread:
    """A thread's log, and what has been read of it."""

    def __init__(self) -> None:
        self.id, self.log = threading.get_native_id(), list[Any]()
        self.lookup: bool | None = None  # the result of a lookup that nothing has followed yet
        self.held = self.step_end_due = False
        # Each open run, with the end of its pre-graph bytecode and its time in nested runs.
        self.open: list[list[Any]] = []
        self.waiting: list[Call] = []  # ended, and waiting for the call around them


class _Local(threading.local):
    """Gives each thread its `_Thread`, and lists it where other threads can read its log."""

    @untraced.mark
    def __init__(self, everyone: dict[_Thread, weakref.ref[Any]]) -> None:
        self.thread = thread = _Thread()
        self.append = thread.log.append
        running = iter(globals, None) if _BY_MODULE else map(_mark_of, iter(_getframe, None))
        deaths = map(self.append, zip(iter(monotonic_ns, None), running, strict=False))
        self.note_death = functools.partial(next, deaths)
        everyone[thread] = weakref.ref(self.note_death)  # which dies with the thread


@dataclass
class _Step:
    """What has been recorded in an open step."""

    calls: list[Call] = field(default_factory=list)
    folds: dict[int, Fold] = field(default_factory=dict)
    has_first_call: bool = False
    times: StepTimes = field(default_factory=StepTimes)


class PythonRecorder:
    """A `Recorder`. It sees no lookup times, no ranges, and no operators of other threads."""

    _last_times = StepTimes()

    def __init__(self, wiring: Wiring, entry_id: Callable[[CodeType], str]) -> None:
        import torch

        self._wiring, self._entry_id = wiring, entry_id
        self._profiler, self._handles = torch.autograd.profiler, torch.utils.hooks.RemovableHandle
        # Before 2.13 a first compile has a lookup too, for which no hook is called.
        self._always_looks_up = torch.__version__ < (2, 13)
        self._regions = [_Region(0, "?")]
        self._by_id: dict[str, _Region] = {}
        self._by_code: dict[int, tuple[_Region, weakref.ref[CodeType]]] = {}
        self._limited: list[int] = []
        self._patches = Patches()
        self._allowance = self._muted_thread = 0
        self._steps: dict[int, _Step] = {}
        self._left: dict[int, _Step] = {}
        self._automatic: dict[int, int] = {}  # the token of the automatic step, by its thread
        self._loose: collections.deque[Call] = collections.deque(maxlen=MAX_LOOSE)
        self._threads: dict[_Thread, weakref.ref[Any]] = {}
        self._local, self._lock = _Local(self._threads), threading.RLock()
        self._is_reading, self.readings = False, Readings()
        self.on_collection = self.readings.on_collection
        # Python fetches each special method through its property, and then calls what that gave.
        note_death = property(operator.attrgetter("local.note_death"))
        self._token_type: Any = type(
            "Token", (_Token,), {"local": self._local, "__del__": note_death}
        )
        append = property(operator.attrgetter("local.append"))
        self.lookup_hook = type("Result", (int,), {"local": self._local, "__init__": append})

    @untraced.mark
    def pregraph_enter(self) -> Any:
        frame, thread = _getframe(1), self._local.thread
        code, caller = frame.f_code, frame.f_back
        if len(thread.log) > _LONGEST_LOG:
            self._read(thread)
        region = (self._by_code.get(id(code)) or self._meet(code))[0]
        region.runs += 1
        if region.watched is not None:
            self._note_last_run(region)
        if region.ends_step:
            thread.step_end_due = True
        origin = None
        if self._steps or self._allowance > 0 or region.runs <= FIRST_CALLS:
            origin = self._origin(thread, region)
        token = self._token_type()
        if self._profiler._is_profiler_enabled:
            token.profiler_range = profiler.open_range("Pregraph bytecode")
        thread.log.append((region, code, caller and _mark_of(caller), origin, monotonic_ns()))
        return token

    @untraced.mark
    def pregraph_exit(self, token: Any) -> None:
        if type(token) is self._token_type:
            self._local.append(monotonic_ns())
            if token.profiler_range is None:
                return
        token.__exit__(None, None, None)

    def _meet(self, code: CodeType) -> tuple[_Region, weakref.ref[CodeType]]:
        compile_id = safety.shielded(self._entry_id)(code) or ""
        if compile_id not in self._by_id:
            self.register_region(compile_id, False)
        forget = weakref.ref(code, functools.partial(self._by_code.pop, id(code)))
        return self._by_code.setdefault(id(code), (self._by_id[compile_id], forget))

    def _origin(self, thread: _Thread, region: _Region) -> _Origin | None:
        if thread.id == self._muted_thread:
            return None
        variable = self._wiring.context_variable
        context = variable.get() if variable else {}
        token = context.get(self._wiring.step_key, 0)
        if token not in self._steps:
            token = self._automatic.get(threading.get_ident(), 0)
        is_first = region.runs <= FIRST_CALLS
        if token not in self._steps:
            if self._allowance <= 0 and not is_first:
                return None
            self._allowance -= 1
        return _Origin(context, token, is_first)

    # ---- Reading the logs

    def _read(self, thread: _Thread) -> None:
        with self._lock:
            if not self._is_reading:  # or a signal handler has interrupted this very method
                try:
                    self._is_reading, entries = True, thread.log[:]
                    del thread.log[: len(entries)]
                    self._replay(thread, entries)
                finally:
                    self._is_reading = False

    def _replay(self, thread: _Thread, entries: list[Any]) -> None:
        lookup, stack = thread.lookup, thread.open
        for entry in entries:
            kind = type(entry)
            if kind is bool:
                if lookup is not None:
                    self._count_lone_lookup(lookup)
                lookup = entry
            elif kind is int:
                if stack:
                    stack[-1][1] = entry
            elif len(entry) > 2:
                entry[0].calls += 1
                if lookup:
                    entry[0].hits, lookup = entry[0].hits + 1, None
                stack.append([entry, 0, 0])
            elif stack:
                (region, _, caller, origin, start), pregraph_end, excluded = stack.pop()
                end, running = entry
                # A traceback that holds the frame lets it die late, and then its end is unknown.
                if running is not caller or not pregraph_end:
                    stack.clear()
                    continue
                if stack:
                    stack[-1][2] += end - start
                pregraph, self_time = pregraph_end - start, end - start - excluded
                region.self_time += self_time
                region.pregraph_time += pregraph
                region.buckets[((pregraph - 1) // 1000).bit_length()] += 1
                if pregraph < region.least:
                    region.least = pregraph
                if origin is not None:
                    times = (0, 0, start, end, start, pregraph_end)
                    call = Call(region.slot, NO_LOOKUP, *times, thread.id, origin.context)
                    self._store(thread, call, origin, self_time)
                if not stack and thread.waiting:
                    self._release(thread)
        thread.lookup = lookup

    def _read_own_log(self) -> _Thread:
        """Afterwards its open runs are exact: those that a traceback holds are not on the stack."""
        thread: _Thread = self._local.thread
        frame = _getframe(1)
        with self._lock:
            self._read(thread)
            while thread.open and not _is_running(thread.open[-1][0][1], frame):
                thread.open.pop()
        return thread

    def _read_all_logs(self) -> None:
        own = self._read_own_log()
        with self._lock:
            for thread, is_alive in list(self._threads.items()):
                has_exited = is_alive() is None
                self._read(thread)
                if not thread.open or len(thread.waiting) > PER_STEP:
                    self._release(thread)
                # Another thread's latest lookup may be about to run its region.
                if thread.lookup is not None and (has_exited or thread is own):
                    self._count_lone_lookup(thread.lookup)
                    thread.lookup = None
                if has_exited:
                    del self._threads[thread]

    def _count_lone_lookup(self, hit: bool) -> None:
        if hit:  # an entry without a graph, and so without pre-graph bytecode
            self._regions[0].hits += 1
        else:
            self._regions[self._limited[0] if len(self._limited) == 1 else 0].eager += 1

    def _store(self, thread: _Thread, call: Call, origin: _Origin, self_time: int) -> None:
        step, slot = self._steps.get(origin.step), call.slot
        if step is None:
            thread.waiting.append(call)
        elif origin.is_first or len(step.calls) < PER_STEP:
            step.has_first_call |= origin.is_first
            step.calls.append(call)
        else:
            fold = step.folds.get(slot) or Fold(slot, False, 0, 0, call.start, call.end)
            totals = fold.number + 1, fold.time + self_time, min(fold.start, call.start), call.end
            step.folds[slot] = Fold(slot, False, *totals)

    def _release(self, thread: _Thread) -> None:
        self._loose += thread.waiting
        thread.waiting.clear()

    # ---- The rest of the Recorder interface

    def _watch_returns(self) -> None:
        """Costs each compiled call a little, so it waits for a region that ends a step."""
        from torch._dynamo import eval_frame

        def switched(*_: Any) -> None:
            thread = self._local.thread
            if thread.step_end_due and not self._read_own_log().open:
                thread.step_end_due = False
                self._wiring.on_step_end()

        if not self._patches.status:
            with self._patches.feature("compiled optimizers"):
                self._patches.observe(eval_frame, "set_eval_frame", after=switched)

    def hold_lookup(self) -> None:
        with self._lock:
            thread = self._local.thread
            self._read(thread)  # a finalizer can get here between a frame's end and its token's
            thread.held = thread.lookup is False or self._always_looks_up
            if thread.lookup:
                self._count_lone_lookup(True)
            thread.lookup = None

    def claim_miss(self) -> tuple[int, int] | None:
        thread = self._local.thread
        held, thread.held = thread.held, False
        return (0, 0) if held else None

    def resume(self, paused: int, callback: Any) -> None:
        for run in self._read_own_log().open[-1:]:
            run[2] += paused

    def register_region(self, compile_id: str, ends_step: bool) -> int:
        region = self._by_id[compile_id] = _Region(len(self._regions), compile_id, ends_step)
        self._regions.append(region)
        if ends_step:
            self._watch_returns()
        return region.slot

    def region_id(self, slot: int) -> str:
        return self._regions[slot].id

    def name_eager_calls(self, slot: int, callback: Any) -> None:
        self._limited.append(slot)

    def watch(self, slot: int, attributes: list[tuple[weakref.ref[type], str]]) -> None:
        self._regions[slot].watched = attributes
        self._note_last_run(self._regions[slot])

    def _note_last_run(self, region: _Region) -> None:
        found = [class_attribute(owner(), name) for owner, name in region.watched or ()]
        region.last_run = LastRun([0 if f is None else id(f) for f in found], self._handles.next_id)

    def last_run(self, slot: int) -> LastRun:
        return self._regions[slot].last_run

    def open_step(self, token: int, automatic: bool, thread: int, *_: int) -> bool:
        if token not in self._steps:
            self._steps[token] = _Step()
        self.readings.open_step(token, thread)
        if automatic:
            self._automatic = {thread: token}
        return False

    def split_step(self, token: int, successor: int, since: int) -> None:
        self._read_all_logs()
        if step := self._steps.get(token):
            later = [call for call in step.calls if call.start >= since]
            self._steps[successor] = _Step(later, {}, step.has_first_call)
            step.calls = [call for call in step.calls if call.start < since]

    def leave_step(self, token: int, end: int) -> bool:
        self._read_all_logs()
        if step := self._steps.pop(token, None):
            step.times = self.readings.leave_step(token)
            self._left[token] = step
        return bool(step and step.has_first_call)

    def close_step(self, token: int, wanted: bool, clock_offset: int) -> StepEvents | None:
        step = self._left.pop(token, None)
        if step:
            calls = len(step.calls) + sum(fold.number for fold in step.folds.values())
            self._last_times = step.times._replace(calls=calls)
        else:
            self._last_times = StepTimes()
        if step is None or not (wanted or step.has_first_call):
            return None
        shifted = [_shifted(call, clock_offset) for call in step.calls]
        folds = [
            fold._replace(start=fold.start + clock_offset, end=fold.end + clock_offset)
            for fold in step.folds.values()
        ]
        return StepEvents(shifted, [], folds, step.has_first_call)

    def take_times(self) -> StepTimes | None:
        return self._last_times

    def defer_step_end(self) -> bool:
        thread = self._read_own_log()
        thread.step_end_due = bool(thread.open) and not thread.step_end_due
        if thread.step_end_due:
            self._watch_returns()
        return thread.step_end_due

    def grant(self, calls: int, most: int) -> None:
        self._allowance = min(self._allowance + calls, most)

    def take_calls(self, clock_offset: int) -> list[Call]:
        with self._lock:
            self._read_all_logs()
            return [_shifted(self._loose.popleft(), clock_offset) for _ in range(len(self._loose))]

    def take_counts(self) -> list[Counts]:
        with self._lock:
            self._read_all_logs()
            busy = (r for r in self._regions if r.calls or r.hits or r.eager or r.self_time)
            return [region.take_counts() for region in busy]

    def mute(self, muted: bool) -> None:
        self._muted_thread = threading.get_native_id() if muted else 0

    def forget_events(self) -> None:
        self._lock, self._is_reading = threading.RLock(), False
        self.readings.forget()
        self._steps.clear()
        self._left.clear()
        self._loose.clear()
        self._threads.clear()
        self._local.__init__(self._threads)  # type: ignore[misc]
        for region in self._regions:
            region.clear()

    def stop(self) -> None:
        self._patches.undo()
        self._token_type.__del__ = int  # at shutdown there is no running code to note
        self.forget_events()
        self._allowance = 0


def _is_running(code: CodeType, frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def _shifted(call: Call, offset: int) -> Call:
    start, end, pregraph_end = call.start + offset, call.end + offset, call.pregraph_end + offset
    return call._replace(start=start, end=end, pregraph_start=start, pregraph_end=pregraph_end)
