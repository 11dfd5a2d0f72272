"""Kineto profile windows: the user's `profile()` blocks, their own profiler, and our triggers."""

import threading
import time

from ..._torch import profiler
from ...core.services import Adapter, Services
from ...core.steps.step import Step
from .conversion import Conversion
from .on_demand import Mailbox
from .triggers import WindowTriggers
from .windows import Windows


class Profiles(Adapter):
    """Joins the parts, and subscribes to steps only while a window is open or wanted."""

    def install(self, services: Services) -> None:
        self._services, self._mailbox = services, Mailbox()
        self._conversion = Conversion(services, self._mailbox)
        self.windows = windows = Windows(services, self._conversion, self._subscribe)
        self._triggers = WindowTriggers(services, windows, self._conversion, self._mailbox)
        self._subscribing = threading.RLock()
        hooks = (windows.user_preparing, windows.user_starting, windows.user_stopped)
        services.torch_imported.add(lambda: profiler.watch(services.patches, *hooks))
        services.identity_changed.add(self._open_mailbox)
        # A compile would swell and slow a window. And only its own thread can stop one.
        services.compile_starting.add(self._triggers.end_window)
        services.openers["profile"] = windows.enter
        services.steps.slow_step.add(self._after_slow_step)
        services.device.captures_changed.add(self._after_capture)
        services.thread_stopping.add(self._triggers.end_window)
        self._subscribe()

    def uninstall(self) -> None:
        self.windows.close()
        self._mailbox.close()

    def after_fork(self) -> None:
        self._subscribing = threading.RLock()
        for part in (self._mailbox, self._conversion, self.windows, self._triggers):
            part.after_fork()
        self._subscribe()

    def tick(self, is_once_a_second: bool) -> bool:
        self._triggers.tick(is_once_a_second)
        self._subscribe()
        return self._conversion.collect()

    def flush(self, deadline: float) -> bool:
        while self._conversion.collect():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)
        return True

    def _open_mailbox(self) -> None:
        output = self._services.output
        if not output.shares_a_courier:
            self._mailbox.open(output.identity.run_id, output.identity.rank)

    def _subscribe(self) -> None:
        steps = self._services.steps
        with self._subscribing:  # or a thread could act on what it saw before a window opened
            is_needed = self._triggers.is_needed or self.windows.is_busy
            steps.starting.include(self._before_step, is_needed)
            steps.ended.include(self._after_step, is_needed)

    def _after_slow_step(self) -> None:
        self._triggers.after_slow_step()
        self._subscribe()

    def _after_capture(self) -> None:
        if self.windows.is_busy and not profiler.is_in_backward():
            self.windows.stop_displaced()

    def _before_step(self, is_explicit: bool) -> None:
        self._triggers.before_step()

    def _after_step(self, step: Step) -> None:
        self._triggers.after_step(step)
        self.windows.stop_displaced()
        self._subscribe()
