"""Keeps py-spy running on the job and on one DataLoader worker, within a share of a core."""

import collections
import threading
import time
from typing import NamedTuple

from torch_otel_exporters import children

from ... import safety
from ...core.steps.open_work import OpenWork
from ...core.steps.sampling import Allowance
from .py_spy import Recording, samples_in
from .sites import Site, site_of

WINDOW = 5  # seconds; py-spy hands its samples over only when it ends
_LEAST_RATE, _FIRST_RATE, _MOST_RATE = 2, 25, 100
_CPU_TO_ATTACH = 0.01  # seconds
_MOST_SITES = 5000
_MOST_FAILURES = 3
_MAIN = ("<module>", "_run_module_as_main")  # the outermost function of a main thread
_NOT_PERMITTED = "the system does not let one process read another"


class Window(NamedTuple):
    """The samples of one run of py-spy."""

    rate: int  # samples per second
    threads: dict[int, list[tuple[int, Site | None]]]  # by Python's id
    main_thread: int | None


class _Sampler:
    """Runs py-spy again and again on a thread of its own, and leaves the results in `windows`."""

    _HIGH_RATE: int
    _IS_WORKER: bool

    def __init__(self, share_of_a_core: float) -> None:
        self.windows: collections.deque[Window] = collections.deque(maxlen=20)
        self.share_of_a_core, self.problem = share_of_a_core, ""
        self.began_at = 0.0  # the monotonic start of the current run
        self._rate: float = _FIRST_RATE
        self._high_rate_until = 0.0
        self._recording: Recording | None = None
        self._sites: dict[Site | None, Site | None] = {}
        self._changed, self._is_stopped = threading.Condition(), False
        safety.start_thread("sampler", self._run_until_stopped)

    def _next_pid(self) -> int | None:
        """Waits until there is a process to sample. None ends the sampling."""
        raise NotImplementedError

    def cut_short(self, patience: float = 0.0, for_good: bool = False) -> None:
        """Hand over the samples so far, and wait up to `patience` seconds for that."""
        with self._changed:
            self._is_stopped |= for_good
            self._changed.notify_all()
            if recording := self._recording:
                recording.cut_short()
                self._changed.wait_for(lambda: self._recording is not recording, patience)

    def use_high_rate(self) -> None:
        """Sample faster in the first seconds of the steps, which are all that a short job has."""
        self._high_rate_until = time.monotonic() + WINDOW
        self.cut_short()

    def _run_until_stopped(self) -> None:
        failures = 0
        while failures < _MOST_FAILURES and (pid := self._next_pid()):
            complaint = self._record(pid)
            failures = failures + 1 if complaint and children.is_alive(pid) else 0
            if failures:
                time.sleep(1.0)
        if failures >= _MOST_FAILURES:
            self.problem = f"py-spy failed: {complaint}"

    def _record(self, pid: int) -> str:
        """Returns what went wrong, if anything."""
        own_cpu, self.began_at = time.thread_time(), time.monotonic()
        uses_high_rate = self.began_at < self._high_rate_until - 1
        rate = self._HIGH_RATE if uses_high_rate else round(self._rate)
        try:
            with self._changed:
                if self._is_stopped:
                    return ""
                self._recording = Recording(pid, rate, WINDOW)
            output = self._recording.wait()
            threads: dict[int, list[tuple[int, Site | None]]] = {}
            main_thread = None
            for taken, thread, stack in samples_in(output):
                threads.setdefault(thread, []).append(
                    (taken, self._interned(site_of(stack, self._IS_WORKER)))
                )
                if stack and stack[0].function in _MAIN:
                    main_thread = thread
            self.windows.append(Window(rate, threads, main_thread))
        except OSError as error:
            return error.strerror or "it cannot be started"
        finally:
            with self._changed:
                self._recording = None
                self._changed.notify_all()
        lasted = time.monotonic() - self.began_at
        if threads and lasted > 1:  # what a sample costs depends on the threads and their depth
            sampling = output.cpu_seconds + time.thread_time() - own_cpu - _CPU_TO_ATTACH
            affordable = (self.share_of_a_core - _CPU_TO_ATTACH / WINDOW) * rate * lasted
            self._rate = min(
                max(affordable / max(sampling, 1e-3), _LEAST_RATE), 2 * rate, _MOST_RATE
            )
        return "" if output.trace else output.complaint or "it gave no samples"

    def _interned(self, site: Site | None) -> Site | None:
        """Equal sites share their memory."""
        if len(self._sites) > _MOST_SITES:
            self._sites.clear()
        return self._sites.setdefault(site, site)


def is_readable(pid: int) -> bool:
    """The kernel makes the same check for this file as for py-spy."""
    try:
        with open(f"/proc/{pid}/mem", "rb"):
            return True
    except PermissionError:
        return False
    except OSError:  # it has ended, or py-spy will say what is wrong
        return True


class JobSampler(_Sampler):
    _HIGH_RATE, _IS_WORKER = 90, False

    def __init__(self, pid: int, open_work: OpenWork, share_of_a_core: float) -> None:
        self._pid, self._open_work = pid, open_work
        super().__init__(share_of_a_core)

    def _next_pid(self) -> int | None:
        if not is_readable(self._pid):  # the stack of a hang needs this too
            self._open_work.show_unreadable(True)
            while self._open_work.status().is_unreadable and not self._is_stopped:
                time.sleep(0.05)
            if not is_readable(self._pid) and self._open_work.status().wants_samples:
                self.problem = _NOT_PERMITTED
        is_wanted = self._open_work.status().wants_samples and not (
            self._is_stopped or self.problem
        )
        return self._pid if is_wanted and children.is_alive(self._pid) else None


class WorkerSampler(_Sampler):
    """The workers of one DataLoader all do the same, so it takes one of each loader in turn."""

    _HIGH_RATE, _IS_WORKER = 40, True

    def __init__(self, share_of_a_core: float) -> None:
        self._pids: collections.deque[int] = collections.deque(maxlen=8)
        self._starts = Allowance(per_second=1 / WINDOW, most=12)  # epochs may be very short
        super().__init__(share_of_a_core)

    def follow(self, pid: int) -> None:
        with self._changed:
            self._pids.appendleft(pid)
            self._high_rate_until = self._high_rate_until or time.monotonic() + 2 * WINDOW
        self.cut_short()

    def _next_pid(self) -> int | None:
        with self._changed:
            while not self._is_stopped:
                if not (self._pids and self._starts.has_some(time.monotonic_ns())):
                    self._changed.wait(1.0 if self._pids else None)
                elif children.is_alive(pid := self._pids.popleft()) and is_readable(pid):
                    self._pids.append(pid)
                    self._starts.spend(1)
                    return pid
        return None
