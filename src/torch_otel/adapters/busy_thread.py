"""Tells a thread that is busy, as in an eager evaluation, from one that is stuck.

Neither begins a step, a range or a compiled call. A busy one runs operators, or uses the CPU in
several places of its code. A loop that only spins on a condition is seen in one place or two.
A process that is no rank, and runs operators, simply makes progress, since nobody waits for it.
"""

import math
import sys
import threading
import time
from types import CodeType

from torch_otel_exporters import host_signals

from .._torch.circumstances import is_torchs
from ..core.host import Adapter, Host

_QUIET_BEFORE_LOOKING = 1.0  # seconds
_LEAST_CPU_SHARE, _LEAST_PLACES = 0.1, 3
_SAMPLES_IN_A_LOOK = 100


def _cpu_seconds(thread: threading.Thread) -> float:
    """Linux numbers a thread's CPU clock after the thread. Asking pthreads crashes if it has ended."""
    with host_signals.suppress(OSError):
        return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    return 0.0


class BusyThread(Adapter):
    """Looks once a second while there is no progress, and notes when it last saw work."""

    def install(self, host: Host) -> None:
        self._host = host
        self._progress, self._quiet_since = -1, 0.0
        self._thread: threading.Thread | None = None  # the one that is being looked at
        self._cpu_reading = 0.0, math.inf  # when, and the thread's CPU seconds then
        self._places: set[tuple[CodeType, int]] = set()
        self._samples_left = 0

    def tick(self, is_slow_beat: bool) -> bool:
        if is_slow_beat:
            self._begin_look()
        if self._thread is None:
            return False
        recorder = self._host.recording.recorder
        ran_an_operator = recorder and recorder.watch_operators(self._thread.ident or 0)
        if ran_an_operator or (self._samples_left and self._has_moved(self._thread)):
            self._note_work(bool(ran_an_operator) or self._was_seen_in_torch())
            self._end_look()
        return self._samples_left > 0

    def _begin_look(self) -> None:
        open_work, steps, now = self._host.output.open_work, self._host.steps, time.monotonic()
        if open_work is None:
            return
        status = open_work.status()
        if status.progress != self._progress:
            self._progress, self._quiet_since = status.progress, now
        if status.pause or not (steps.open or status.is_rank):
            self._cpu_reading = now, math.inf
            self._end_look()
            return
        stepping = next((step.thread for step in list(steps.open.values())), None)
        threads = (thread for thread in threading.enumerate() if thread.ident == stepping)
        thread = next(threads, threading.main_thread())
        (then, used_then), used = self._cpu_reading, _cpu_seconds(thread)
        self._cpu_reading, self._places = (now, used), set()
        if now - self._quiet_since < max(_QUIET_BEFORE_LOOKING, 2 * status.typical / 1e9):
            self._end_look()
            return
        self._thread = thread
        uses_cpu = used - used_then > _LEAST_CPU_SHARE * (now - then)
        self._samples_left = _SAMPLES_IN_A_LOOK if uses_cpu else 0

    def _has_moved(self, thread: threading.Thread) -> bool:
        self._samples_left -= 1
        if frame := sys._current_frames().get(thread.ident or 0):
            self._places.add((frame.f_code, frame.f_lineno))
        return len(self._places) + self._was_seen_in_torch() >= _LEAST_PLACES

    def _was_seen_in_torch(self) -> bool:
        files = (code.co_filename for code, _ in self._places)
        return "torch" in sys.modules and any(map(is_torchs, files))

    def _note_work(self, is_in_torch: bool) -> None:
        if (open_work := self._host.output.open_work) is None:
            return
        if is_in_torch and not open_work.status().is_rank:
            self._progress = open_work.show_progress()
        else:
            open_work.show_busy(time.monotonic_ns())

    def _end_look(self) -> None:
        if self._thread and (recorder := self._host.recording.recorder):
            recorder.watch_operators(0)
        self._thread, self._samples_left = None, 0

    def after_fork(self) -> None:
        self._end_look()
