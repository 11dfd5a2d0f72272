"""Starts and stops Kineto for our windows, and gives way to the user's own profiler."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch_otel_exporters import job_signals

from ... import safety
from ..._torch import accelerator, profiler
from ...core.services import Services
from .conversion import Conversion
from .timeline import Timeline

_IDLE_PATIENCE = 30.0


class Window(Timeline):
    """One run of a profiler. `profiler` is None when it is the user's."""

    def __init__(self, services: Services, owner: "Windows", started: Any = None) -> None:
        super().__init__(services)
        self._owner, self.profiler = owner, started
        self.overdue_since = 0.0
        self.device_index: int | None = None

    @property
    def is_on_this_thread(self) -> bool:
        return self.thread == threading.get_native_id()

    @property
    def has_thread(self) -> bool:
        return job_signals.exists(f"/proc/self/task/{self.thread}")

    def leave(self, error: BaseException | None) -> None:
        self._owner.stop(self)

    def ask_to_pause(self) -> None:
        """Only the window's own thread can pause it, and does so at its next operator."""
        self.overdue_since = self.overdue_since or time.monotonic()
        if tap := self._services.recorders.tap:
            tap.call_at_next_operator()

    def context_switched(self) -> None:
        self.note()
        self.note_line()
        if self.overdue_since and self.is_on_this_thread and self.is_following:
            if profiler.is_in_backward() or self._services.device.captures:
                self.ask_to_pause()
            else:
                self.unfollow()
                profiler.pause(self.profiler, kineto_too=True)


class Windows:
    """A process has one Kineto session, and only the thread that started a profiler can stop it.

    So a window of ours is *displaced* when the user starts a profiler on another thread: it is
    given up at once, and stopped later, when its own thread comes by.
    """

    def __init__(
        self, services: Services, conversion: Conversion, on_open: Callable[[], object]
    ) -> None:
        self.window: Window | None = None
        self._services, self._conversion, self._on_open = services, conversion, on_open
        self._users_window: Window | None = None  # over, and waiting for trace_handler()
        self._user_is_profiling = self._acting = self._expects_handler = False
        self._displaced: list[Window] = []
        self._postponed: Window | None = None  # it was to stop during a capture
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        self._lock, self._displaced = threading.RLock(), []
        if self.window and self.window.profiler:
            profiler.leave_behind(self.window.profiler)
        self._unfollow()

    @property
    def is_busy(self) -> bool:
        return bool(self.window or self._displaced)

    def close(self) -> None:
        window = self.window
        if window and window.profiler and window.is_on_this_thread:
            self.stop(window)
        if window and window is self.window:
            self._unfollow()
            if window.profiler:
                self._displaced.append(window)
                profiler.release_kineto(window.profiler)

    def _follow(self, window: Window) -> None:
        self.window = window
        self._on_open()
        window.follow(window.context_switched)

    def _unfollow(self) -> None:
        window, self.window = self.window, None
        if window:
            window.unfollow()

    # ---- Our own windows

    def enter(self, record_shapes: bool) -> Window | None:
        window = self.start(record_shapes)
        if window is None:
            safety.say_once(
                "profile() recorded nothing, because another profiler, a range of one, "
                "or a graph capture was open"
            )
        return window

    def start(self, record_shapes: bool = False, is_jobs_thread: bool = True) -> Window | None:
        """Start a window, unless a profiler or a capture is running."""
        if "torch" not in sys.modules:
            return None
        with self._lock:
            self.stop_displaced()
            tap = self._services.recorders.tap
            if self.is_busy or self._user_is_profiling or profiler.is_recording():
                return None
            # Torch 2.13 crashes when an event that began under one profiler ends under another.
            if tap and tap.unfinished_events():
                return None
            device, device_type = self._services.device, accelerator.type_in_use()
            index = device.index
            if index is None and not is_jobs_thread:
                device_type = None  # on this thread, torch would take device 0 for the job's
            with device.no_new_capture:
                if device.captures:
                    return None
                with self._own_action(), accelerator.selected(index):
                    window = Window(
                        self._services, self, profiler.start(record_shapes, device_type)
                    )
            window.device_index = index
            try:
                self._follow(window)
            except BaseException:
                self.stop(window)
                raise
            return window

    def stop(self, window: Window) -> None:
        """Torch synchronises the current device when a profiler stops."""
        with self._lock, self._services.device.no_new_capture:
            if self._services.device.captures:
                self._postponed = window
                return
            if window is self.window:
                try:
                    self._unfollow()
                finally:
                    with self._own_action(), accelerator.selected(window.device_index):
                        window.profiler.stop()
                self._conversion.start(window.job(), window.profiler, None)
            elif window in self._displaced:
                profiler.pause(window.profiler)
            self.stop_displaced()

    def expire(self, window: Window) -> None:
        """Called again and again, from another thread, once a window is past its time."""
        with self._lock:
            if window is self.window:
                window.ask_to_pause()
                is_idle = time.monotonic() > window.overdue_since + _IDLE_PATIENCE
                if (is_idle and window.is_following) or not window.has_thread:
                    self.close()

    @contextlib.contextmanager
    def _own_action(self) -> Iterator[None]:
        """The profiler hooks that fire in here are about our profiler, not a user's."""
        self._acting, pause = True, self._services.pauses.begin("profiler")
        try:
            yield
        finally:
            self._acting = False
            if pause:
                self._services.pauses.end(pause)

    def stop_displaced(self) -> None:
        """Stop this thread's displaced windows, and one whose stop a capture has put off."""
        with self._lock, self._services.device.no_new_capture:
            if self._services.device.captures:
                return
            if (postponed := self._postponed) and postponed.is_on_this_thread:
                self._postponed = None
                self.stop(postponed)
            for window in [] if self._user_is_profiling else list(self._displaced):
                if not window.has_thread:
                    self._displaced.remove(window)
                    profiler.declare_stopped()
                elif window.is_on_this_thread:
                    self._displaced.remove(window)
                    with self._own_action(), accelerator.selected(window.device_index):
                        profiler.discard(window.profiler)

    # ---- The user's profiler

    def expect_handler(self) -> None:
        """`trace_handler()` exists, so a profiler that has a handler is worth following."""
        self._expects_handler = True

    def user_preparing(self) -> None:
        with self._lock:
            if not self._acting:
                self.stop_displaced()
                self.close()
                self._user_is_profiling = True

    def user_starting(self, has_handler: bool) -> None:
        with self._lock:
            if not self._acting:
                self.user_preparing()
                if has_handler and self._expects_handler:
                    self._follow(Window(self._services, self))

    def user_stopped(self) -> None:
        with self._lock:
            if not self._acting:
                self._user_is_profiling = False
                if self.window and self.window.profiler is None:
                    self._users_window = self.window
                    self._unfollow()

    @safety.shielded
    def adopt(self, finished: Any, saved: str | None) -> None:
        window, self._users_window = self._users_window, None
        self._conversion.start((window or Timeline(self._services)).job(), finished, saved)
