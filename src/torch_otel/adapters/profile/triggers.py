"""Windows that nobody wrote a `with` block for: periodic, after a slow step, or on demand."""

import threading
import time
from typing import NamedTuple

from ..._torch import profiler
from ...core.services import Services
from ...core.steps.sampling import FIRST_STEPS
from ...core.steps.step import Step
from .conversion import Conversion
from .on_demand import Mailbox
from .windows import Window, Windows

_SLOW_STEP_INTERVAL = 300.0
_MAX_BACKLOG = 4


class _Request(NamedTuple):
    """A window that is to start with the next step."""

    steps: int
    seconds: float
    asked_at: float | None = None  # set for `torch-otel profile`, which waits for a reply


class WindowTriggers:
    """Decides when such a window starts and stops.

    No decision here involves another rank, so no rank ever waits for one.
    """

    def __init__(
        self, services: Services, windows: Windows, conversion: Conversion, mailbox: Mailbox
    ) -> None:
        self._options, self._steps, self._device = services.options, services.steps, services.device
        self._windows, self._conversion, self._mailbox = windows, conversion, mailbox
        self._default = _Request(services.options.profile_steps, services.options.profile_seconds)
        self._wanted: _Request | None = None
        self._window: Window | None = None
        self._steps_left, self._deadline = 0, 0.0
        self._next_slow_window = 0.0
        self._stopped_at: int | None = None
        self._is_automatic = False
        self._lock = threading.RLock()

    @property
    def is_needed(self) -> bool:
        """Whether steps have to call us."""
        return bool(self._options.profile_every or self._wanted or self._window)

    def after_fork(self) -> None:
        self._lock, self._wanted, self._window = threading.RLock(), None, None

    def before_step(self) -> None:
        every, count = self._options.profile_every, self._steps.count
        # Kineto during a compile has caused NCCL timeouts, so the first steps are left alone.
        due = every and count >= FIRST_STEPS and not count % every
        if due and self._steps.identity.share.reports_detail:
            self._wanted = self._wanted or self._default
        self._start()

    def after_step(self, step: Step) -> None:
        self._is_automatic = step.is_automatic
        if self._window and self._window.is_on_this_thread:
            self._steps_left -= 1
            self._stop_if_due()

    def after_slow_step(self) -> None:
        is_wanted = self._options.profile_slow_steps and self._steps.count > FIRST_STEPS
        if is_wanted and time.monotonic() >= self._next_slow_window:
            self._next_slow_window = time.monotonic() + _SLOW_STEP_INTERVAL
            self._wanted = self._wanted or self._default

    def end_window(self) -> None:
        self._steps_left = 0
        self._stop_if_due()

    def tick(self, reads_mail: bool) -> None:
        """On the background thread, which also profiles a job that has no steps."""
        if reads_mail and (asked := self._mailbox.take_request()):
            steps, seconds = int(asked.get("steps", 1)), float(asked.get("seconds", 10))
            self._wanted = _Request(steps, seconds, time.monotonic())
        self._stop_if_due()
        window = self._window
        if window and time.monotonic() >= self._deadline:
            self._windows.expire(window)
            if not window.has_thread:
                self._window = None
        wanted = self._wanted
        stepless = self._steps.count == 0 and not self._steps.open
        if wanted and wanted.asked_at and stepless:
            self._start(is_jobs_thread=False)

    def _start(self, is_jobs_thread: bool = True) -> None:
        with self._lock:
            # The optimizer's own range is open across the boundary at which a window just stopped.
            just_stopped = self._stopped_at == self._steps.count
            if self._wanted is None or just_stopped or self._must_wait():
                return
            request, self._wanted = self._wanted, None
            busy = self._window or self._conversion.backlog() >= _MAX_BACKLOG
            window = None if busy else self._windows.start(is_jobs_thread=is_jobs_thread)
            if window:
                self._window, self._steps_left = window, request.steps
                self._deadline = time.monotonic() + request.seconds
            if request.asked_at:
                message = "profiling" if window else "another profile is running or being converted"
                self._mailbox.reply(window is not None, message)

    def _must_wait(self) -> bool:
        return bool(self._device.captures) or profiler.is_in_backward()

    def _stop_if_due(self) -> None:
        window = self._window
        if window is None:
            return
        is_over = self._steps_left <= 0 or time.monotonic() >= self._deadline
        if is_over and window.is_on_this_thread and not self._must_wait():
            self._window = None
            self._stopped_at = (
                self._steps.count if self._is_automatic and self._steps.count else None
            )
            self._windows.stop(window)
