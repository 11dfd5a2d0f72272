"""The readings of a step that the tap takes in C++, for machines without a compiler.

The same ledger judges them. Only the waits for collectives cannot be seen from Python.
"""

import collections
import ctypes
import functools
import itertools
import os
import threading
import time
from typing import Any, NamedTuple

from .recorder import USAGE_INTERVAL_NS, StepTimes

# Python's own calls give up the GIL, and getting it back from a busy thread takes 5 ms each time.
_libc = ctypes.PyDLL(None)
_MOST_THREADS, _MOST_COLLECTIONS = 256, 1 << 14


class _Usage(NamedTuple):
    """A thread's running totals, in nanoseconds but for `wakeups`."""

    at: int = 0
    cpu: int = 0
    run_delay: int = 0
    wakeups: int = 0  # 0 if the kernel does not tell
    process_cpu: int = 0


def _read_usage(native_id: int, now: int) -> _Usage:
    text = ctypes.create_string_buffer(80)
    file = _libc.open(b"/proc/self/task/%d/schedstat" % native_id, os.O_RDONLY | os.O_CLOEXEC)
    if file >= 0:
        try:
            _libc.read(file, text, ctypes.c_size_t(79))
        finally:
            _libc.close(file)
    cpu, delay, wakeups = map(int, text.value.split() or (0, 0, 0))
    return _Usage(now, cpu, delay, wakeups, time.process_time_ns())


def _collection_callback(log: collections.deque[tuple[str, int, int]]) -> Any:
    """For `gc.callbacks`. It runs only built-in functions, so no signal handler can raise in it.

    The collector calls `getattr(watcher, phase, info)`, and each phase is a property that logs.
    """

    def logging(phase: str) -> property:
        times, threads = iter(time.monotonic_ns, None), iter(threading.get_ident, None)
        entries = zip(itertools.repeat(phase), times, threads, strict=False)
        return property(functools.partial(next, map(log.append, entries)))

    watcher = type("Watcher", (), {phase: logging(phase) for phase in ("start", "stop")})
    return functools.partial(getattr, watcher())


class _OpenStep:
    def __init__(self, thread: int, native_id: int, usage: _Usage) -> None:
        self.thread, self.native_id, self.usage = thread, native_id, usage
        self.collecting = self.collecting_at_pause = 0


class Readings:
    """Fetches from a DataLoader are timed as pauses, so their time here is always 0."""

    def __init__(self) -> None:
        self._log = collections.deque[tuple[str, int, int]](maxlen=_MOST_COLLECTIONS)
        self.on_collection = _collection_callback(self._log)
        self._collecting_since = 0
        self._lock = threading.RLock()
        self._latest: dict[int, _Usage] = {}  # by the system's thread id
        self._open: dict[int, _OpenStep] = {}  # by token

    def _usage(self, native_id: int) -> _Usage:
        """Steps that are shorter than the interval share a reading."""
        now, latest = time.monotonic_ns(), self._latest.get(native_id)
        if latest is None or now - latest.at >= USAGE_INTERVAL_NS:
            if len(self._latest) >= _MOST_THREADS:
                self._latest.clear()
            latest = self._latest[native_id] = _read_usage(native_id, now)
        return latest

    def _count_collections(self) -> None:
        with self._lock:
            while self._log:
                phase, now, thread = self._log.popleft()
                since, self._collecting_since = (
                    self._collecting_since,
                    now if phase == "start" else 0,
                )
                for step in list(self._open.values()) if phase == "stop" and since else ():
                    step.collecting += now - since if step.thread == thread else 0

    def open_step(self, token: int, thread: int) -> None:
        self._count_collections()
        native_id = threading.get_native_id()
        if thread != threading.get_ident():
            native_id = next(
                (t.native_id or 0 for t in threading.enumerate() if t.ident == thread), 0
            )
        self._open[token] = _OpenStep(thread, native_id, self._usage(native_id))

    def begin_pause(self, token: int) -> None:
        self._count_collections()
        if step := self._open.get(token):
            step.collecting_at_pause = step.collecting

    def end_pause(self, token: int, elapsed: int, is_a_fetch: bool) -> int:
        """The pause's own time. A collection is taken out of a fetch, and belongs to any other."""
        self._count_collections()
        if (step := self._open.get(token)) is None:
            return elapsed
        if not is_a_fetch:
            step.collecting = step.collecting_at_pause
        return max(0, elapsed - (step.collecting - step.collecting_at_pause))

    def leave_step(self, token: int) -> StepTimes:
        self._count_collections()
        if (step := self._open.pop(token, None)) is None:
            return StepTimes(input=0, gc=0)
        then, now = step.usage, self._usage(step.native_id)
        cpu, delay = now.cpu - then.cpu, now.run_delay - then.run_delay
        return StepTimes(
            input=0,
            gc=step.collecting,
            cpu_contention=delay if then.wakeups and now.wakeups else -1,
            asleep=now.at - then.at - cpu - delay,
            other_threads_cpu=now.process_cpu - then.process_cpu - cpu,
            wakeups=now.wakeups - then.wakeups,
        )

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._open.clear()
        self._latest.clear()
