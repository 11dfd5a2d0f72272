"""Tells a thread that is busy, as in an eager evaluation, from one that is stuck.

Neither begins a step, a range or a compiled call. A busy one runs operators, or uses the CPU in
several places of its code. A loop that only spins on a condition is seen in one place or two.
A process that is no rank, and runs operators, simply makes progress, since nobody waits for it.
"""

import math
import operator
import sys
import threading
import time
from types import CodeType

from torch_otel_exporters import job_signals

from .._torch.circumstances import is_torchs
from ..core.services import Adapter, Services
from ..core.steps.open_work import OpenWork

_LEAST_CPU_SHARE, _LEAST_PLACES = 0.1, 3
_SAMPLES_IN_A_LOOK, _SHORT_SWITCH_INTERVAL = 100, 1e-5
_NO_READING = (-math.inf, 0.0, 0.0)  # when, and the CPU seconds of the thread and of the process


def _cpu_seconds(thread: threading.Thread) -> float:
    """Linux numbers a thread's CPU clock after the thread. Asking pthreads crashes if it has ended."""
    with job_signals.suppress(OSError):
        return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    return 0.0


def _places_of(thread: threading.Thread) -> set[tuple[CodeType, int]]:
    """Where the thread is seen in a short burst of samples, which ends once there are enough.

    We get the GIL mostly where the thread lets go of it, which may always be the same line.
    So it is asked for sooner than usual during the burst.
    """
    places: set[tuple[CodeType, int]] = set()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SHORT_SWITCH_INTERVAL)
    shortened = sys.getswitchinterval()
    for _ in range(_SAMPLES_IN_A_LOOK):
        if frame := sys._current_frames().get(thread.ident or 0):
            places.add((frame.f_code, frame.f_lineno))
        del frame  # it would keep the function's tensors alive
        if len(places) >= _LEAST_PLACES:
            break
        time.sleep(0.001)
    if sys.getswitchinterval() == shortened:  # or the program has set its own meanwhile
        sys.setswitchinterval(usual + 1e-9)  # it is rounded down to microseconds
    return places


class BusyThread(Adapter):
    """Looks once a second while there is no progress, and notes when it sees work."""

    def install(self, services: Services) -> None:
        self._services = services
        self._progress, self._quiet_since = -1, 0.0
        self._watched = 0  # the thread whose operators are being watched, or -1 for all
        self._cpu_reading = _NO_READING

    def tick(self, is_once_a_second: bool) -> None:
        open_work = self._services.output.open_work
        if open_work and self._watched and self._watch(self._watched):
            self._note_work(open_work, is_in_torch=True)
        if open_work and is_once_a_second:
            self._look(open_work)

    def _watch(self, thread: int) -> bool:
        tap, earlier, self._watched = self._services.recorders.tap, self._watched, thread
        return bool(tap and (thread or earlier) and tap.watch_operators(thread))

    def _look(self, open_work: OpenWork) -> None:
        status, steps, now = open_work.status(), self._services.steps, time.monotonic()
        has_progressed, self._progress = status.progress != self._progress, status.progress
        if has_progressed or status.pause or not (steps.open or status.is_rank):
            self._quiet_since, self._cpu_reading = now, _NO_READING
            self._watch(0)
            return
        stepping = next((step.thread for step in list(steps.open.values())), None)
        threads = (thread for thread in threading.enumerate() if thread.ident == stepping)
        thread = next(threads, threading.main_thread())
        earlier, reading = self._cpu_reading, (now, _cpu_seconds(thread), time.process_time())
        elapsed, own_cpu, all_cpu = map(operator.sub, reading, earlier)
        self._cpu_reading = reading
        if now - self._quiet_since < 2 * status.typical / 1e9:
            return
        # It may be waiting for work that it has given to other threads.
        others_work = all_cpu - own_cpu > _LEAST_CPU_SHARE * elapsed
        self._watch(-1 if others_work else thread.ident or 0)
        if earlier is _NO_READING or own_cpu > _LEAST_CPU_SHARE * elapsed:
            places = _places_of(thread)
            files = (code.co_filename for code, _ in places)
            is_in_torch = "torch" in sys.modules and any(map(is_torchs, files))
            if len(places) + is_in_torch >= _LEAST_PLACES:
                self._note_work(open_work, is_in_torch)

    def _note_work(self, open_work: OpenWork, is_in_torch: bool) -> None:
        self._watch(0)
        if is_in_torch and not open_work.status().is_rank:
            self._progress = open_work.show_progress()
        else:
            open_work.show_busy(time.monotonic_ns())

    def after_fork(self) -> None:
        self._watch(0)
