"""Finds out whether the program is ending in good order, or because of an exception.

Python tells an exit hook of an uncaught exception, but not of the status given to `sys.exit`.
That is how `torch.multiprocessing.spawn`, Hydra and many scripts end after an exception.
"""

import sys
import threading
import time
from types import FrameType
from typing import NamedTuple

from .._torch.patches import Patches


class Ending(NamedTuple):
    has_failed: bool
    error: BaseException | None  # the cause of the failure, where that is known


class ExitCalls:
    """Remembers the main thread's latest request to exit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._latest, self._noted_at = Ending(False, None), 0.0

    def forget_if_older_than(self, seconds: float) -> None:
        if time.monotonic() - self._noted_at > 2 * seconds:
            self.forget()

    def watch(self, patches: Patches) -> None:
        patches.observe(sys, "exit", self._note)
        if site := sys.modules.get("_sitebuiltins"):
            patches.observe(site.Quitter, "__call__", lambda _, code=None: self._note(code))

    def _note(self, status: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            has_failed = status is not None and not (isinstance(status, int) and status == 0)
            # A spawned child asks twice, and handles its exception only the first time.
            error = sys.exc_info()[1] or self._latest.error
            self._latest = Ending(has_failed, error if has_failed else None)
            self._noted_at = time.monotonic()

    def ending(self) -> Ending:
        """Call this from an exit hook."""
        # An interactive session leaves the last error that it printed there too.
        if not hasattr(sys, "ps1") and (uncaught := getattr(sys, "last_value", None)) is not None:
            return Ending(True, uncaught)
        if self._latest.has_failed or not _child_has_failed():
            return self._latest
        return Ending(True, sys.exc_info()[1])


def _child_has_failed() -> bool:
    """A child of `multiprocessing` catches every exception, and keeps its status in a variable."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        frame.f_code.co_name == "_bootstrap"
        and frame.f_globals.get("__name__") == "multiprocessing.process"
    ):
        frame = frame.f_back
    # Before Python 3.12, the hook runs while the exception is still on its way to that variable.
    error = sys.exc_info()[1]
    is_raising = error is not None and getattr(error, "code", 1) not in (0, None)
    return bool(frame and (frame.f_locals.get("exitcode") or is_raising))
