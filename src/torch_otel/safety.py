"""The one guard between our code and the job."""

import collections
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch_otel_exporters import descriptors, job_signals

P = ParamSpec("P")
R = TypeVar("R")

errors: collections.Counter[str] = collections.Counter()
_said: set[str] = set()


def record_error(where: str) -> None:
    """Count the exception being handled, and log the first one from each place.

    One that the program's own signal handler raised, while our code ran, is raised again.
    """
    job_signals.reraise_if_from_handler()
    errors[where] += 1
    # At the program's recursion limit there is no room to log, and the fault is not ours.
    if errors[where] == 1 and sys.exc_info()[0] is not RecursionError:
        descriptors.warn(f"internal error in {where}; your job goes on\n{traceback.format_exc()}")


def shielded(function: Callable[P, R]) -> Callable[P, R | None]:
    """Wrap our own code, never the user's or torch's: an exception in it gives None."""

    @functools.wraps(function)
    def shield(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            record_error(function.__qualname__)
            return None

    return shield


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """A daemon thread that takes no signal, so the program's masks and `sigwait` are unaffected."""
    thread = threading.Thread(target=shielded(work), name=name, daemon=True)
    job_signals.with_signals_blocked(thread.start)
    return thread


def say(message: str) -> None:
    descriptors.warn(printable(message))


def say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        say(message)


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor, change its colours or start a new line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
