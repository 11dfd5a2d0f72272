"""Times a stretch in which a step does something other than its work, such as a checkpoint."""

import threading
from time import monotonic_ns
from typing import NamedTuple

from .output.output import Output
from .recorder_manager import RecorderManager
from .steps.lifecycle import Steps
from .steps.step import Step


class Pause(NamedTuple):
    category: str
    start: int
    step: Step | None
    thread: int


class PauseTimer:
    """Of nested pauses the outermost counts, so that categories never overlap."""

    def __init__(self, steps: Steps, recorders: RecorderManager, output: Output) -> None:
        self._steps, self._recorders, self._output = steps, recorders, output
        self._open: dict[int, Pause] = {}

    def after_fork(self) -> None:
        self._open = {}

    @property
    def is_compiling(self) -> bool:
        """On any thread."""
        return any(pause.category == "compile" for pause in list(self._open.values()))

    def begin(self, category: str) -> Pause | None:
        thread, steps = threading.get_ident(), self._steps
        step = steps.paying()
        # One whose end was never seen lasts no longer than its step.
        if (outer := self._open.get(thread)) and outer.step is step:
            return None
        pause = self._open[thread] = Pause(category, monotonic_ns(), step, thread)
        # The tap finds the first forward pass, which leaves the first batch in the start-up.
        is_training = category == "compile" or (category == "input" and not self._recorders.tap)
        if step and is_training and not step.training_began:
            step.training_began = pause.start
        if step and (reader := self._recorders.tap or self._recorders.python_readings):
            reader.begin_pause(step.token)
        self._show()
        return pause

    def end(self, pause: Pause, elapsed: int | None = None) -> None:
        """Give `elapsed` if a span already says how long it took."""
        category, start, step, thread = pause
        if self._open.get(thread) is not pause:
            return
        del self._open[thread]
        self._show()
        elapsed = monotonic_ns() - start if elapsed is None else elapsed
        if step and not step.ended:
            if tap := self._recorders.tap:
                elapsed = tap.end_pause(step.token, elapsed)
            elif readings := self._recorders.python_readings:
                elapsed = readings.end_pause(step.token, elapsed, category == "input")
            step.add_time(category, elapsed)
        elif step is None and self._steps.count:
            between = self._steps.ledger.between_steps
            between[thread, category] = between.get((thread, category), 0) + elapsed

    def add_past(self, category: str, start: int, end: int) -> None:
        """A pause that is known to have been one only now that it is over."""
        step, outer = self._steps.paying(), self._open.get(threading.get_ident())
        if step and not (outer and outer.step is step):
            step.add_time(category, end - start)
            if tap := self._recorders.tap:
                tap.add_past_pause(step.token, start, end)

    def _show(self) -> None:
        """A background thread's pause, such as an asynchronous save, holds up no step."""
        main = threading.main_thread().ident
        shown = [p.category for p in list(self._open.values()) if p.step or p.thread == main]
        if open_work := self._output.open_work:
            open_work.show_pause(shown[-1] if shown else "")
