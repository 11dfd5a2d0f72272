"""Finds out whether the program is ending in good order, or because of an exception.

Python tells an exit hook of an uncaught exception, but not of the status in a `SystemExit`.
That is how `torch.multiprocessing.spawn`, Hydra and many scripts end after an exception.
"""

import opcode
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .. import safety
from .._torch.patches import Patches

_REQUESTS_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Ending(NamedTuple):
    has_failed: bool | None  # None if the program raised a SystemExit that we did not see
    error: BaseException | None = None  # the cause of the failure, where that is known


class _Noted:
    """Stands in for a built-in function. Like that, it never becomes a method, and it pickles."""

    def __init__(self, module: ModuleType, name: str, note: Callable[..., None]) -> None:
        self._note, self.__wrapped__ = safety.shielded(note), getattr(module, name)
        self.__module__, self.__name__, self.__qualname__ = module.__name__, name, name

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._note(*arguments, *options.values())
        self.__wrapped__(*arguments, **options)

    def __reduce__(self) -> str:
        return self.__name__


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


class EndingWatch:
    """Remembers the main thread's latest call of `sys.exit`, and the frame of the main script."""

    def __init__(self) -> None:
        self._latest = Ending(None)
        self._script: FrameType | None = None
        for frame in _stack():
            is_main = frame.f_globals.get("__name__") == "__main__"
            if is_main and frame.f_code.co_name == "<module>" and not hasattr(sys, "ps1"):
                self._script = frame

    def watch(
        self,
        patches: Patches,
        leaves_on_purpose: Callable[[], None],
        stops_itself: Callable[[], None],
    ) -> None:
        """`leaves_on_purpose` is called before a clean end that runs no exit hook.

        `stops_itself` is called before the program raises a signal that will end it, which is what
        uvicorn does once it has shut down.
        """

        def note_signal(number: int = 0) -> None:
            if number in _REQUESTS_TO_STOP and signal.getsignal(number) == signal.SIG_DFL:
                stops_itself()

        patches.replace(signal, "raise_signal", _Noted(signal, "raise_signal", note_signal))
        patches.replace(sys, "exit", _Noted(sys, "exit", self._note))
        quit_at_once = _Noted(os, "_exit", lambda status: None if status else leaves_on_purpose())
        patches.replace(os, "_exit", quit_at_once)
        for name in ("execv", "execve"):
            patches.replace(os, name, _Noted(os, name, lambda *_: leaves_on_purpose()))

    def after_fork(self) -> None:
        self._latest = Ending(None)

    def _note(self, status: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            has_failed = status is not None and not (isinstance(status, int) and status == 0)
            # A spawned child asks twice, and handles its exception only the first time.
            error = sys.exc_info()[1] or self._latest.error
            self._latest = Ending(has_failed, error if has_failed else None)

    def ending(self) -> Ending:
        """Call this from an exit hook."""
        script = self._script
        if script and opcode.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN"):
            return Ending(False)
        # An interactive session leaves the last error that it printed there too.
        if not hasattr(sys, "ps1") and (uncaught := getattr(sys, "last_value", None)) is not None:
            return Ending(True, uncaught)
        return self._latest if self._latest.has_failed else _ending_of_child() or self._latest


def _ending_of_child() -> Ending | None:
    """A child of `multiprocessing` catches every exception, and keeps its status in a variable."""
    for frame in _stack():
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("multiprocessing.process", "_bootstrap"):
            # Before Python 3.12, the hook runs while the exception is on its way to that variable.
            error = sys.exc_info()[1]
            is_raising = error is not None and getattr(error, "code", 1) not in (0, None)
            has_failed = bool(frame.f_locals.get("exitcode") or is_raising)
            return Ending(has_failed, error if has_failed else None)
    return None
