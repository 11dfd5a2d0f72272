"""Ray kills a worker whose training function has returned, and that is no death.

Ray runs the function in a thread and catches its exceptions, so the thread's end does not show
whether it succeeded. The sign of success is that its last act was `flush()`.
"""

import sys
import threading

from ..core.services import Adapter, Services
from ..core.steps.open_work import Fate


class RayWorkers(Adapter):
    """Tells the courier when a worker has finished, so that it takes the kill for no failure."""

    def install(self, services: Services) -> None:
        self._output = services.output
        self._stepping_thread = 0
        self._flushed: tuple[threading.Thread, int] | None = None  # with the progress at that time
        self._has_finished = False
        if services.output.identity.launcher == "ray":
            services.steps.starting.add(self._step_starts)
            # Ray destroys the process group just before the kill, which a tick could miss.
            services.process_group_changed.add(self._look_for_the_end)

    def _step_starts(self, is_explicit: bool) -> None:
        self._stepping_thread = threading.get_ident()
        if self._has_finished and (open_work := self._output.open_work):
            self._has_finished = False
            open_work.show_fate(Fate.MUST_END_IN_ORDER)

    def flush(self, deadline: float) -> None:
        open_work = self._output.open_work
        if open_work and threading.get_ident() == self._stepping_thread and not sys.exc_info()[1]:
            self._flushed = threading.current_thread(), open_work.status().progress

    def tick(self, is_once_a_second: bool) -> None:
        self._look_for_the_end()

    def _look_for_the_end(self) -> None:
        flushed, open_work = self._flushed, self._output.open_work
        if flushed and open_work and not flushed[0].is_alive():
            self._flushed = None
            if flushed[1] == open_work.status().progress:
                self._has_finished = True
                open_work.show_fate(Fate.LEAVES_ON_PURPOSE)

    def after_fork(self) -> None:
        self._flushed, self._has_finished = None, False
