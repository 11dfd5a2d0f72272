"""Keeps our code from hiding or taking the job's signals.

Python runs a signal handler on the main thread between any two instructions, ours included, so an
exception that a handler raises looks like a failure of our code. In code that a job runs, every
`except` block therefore starts with `reraise_if_from_handler()`, and `suppress` stands in for
`contextlib.suppress`. Library calls that hide errors, such as `os.path.exists`, are avoided there.
"""

# The wrappers in `signal` catch ValueError, which a handler may raise too.
import _signal  # type: ignore[import-not-found]
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TypeVar

R = TypeVar("R")
_ALL_SIGNALS = _signal.valid_signals()


def _was_given_its_caller(frame: FrameType, caller: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts, perhaps inside `*args`."""
    values = frame.f_locals.values()
    return any(v is caller or (type(v) is tuple and v and v[-1] is caller) for v in values)


def _came_from_handler(traceback: TracebackType | None) -> bool:
    """Both tests are needed: a handler may uninstall itself, or delete its arguments."""
    if traceback is None or traceback.tb_next is None:
        return False
    handlers = filter(callable, map(_signal.getsignal, _ALL_SIGNALS))
    functions = [getattr(handler, "func", handler) for handler in handlers]
    functions += [type(function).__call__ for function in functions]
    codes = {getattr(function, "__code__", None) for function in functions}
    while inner := traceback.tb_next:
        frame = inner.tb_frame
        if frame.f_code in codes or _was_given_its_caller(frame, traceback.tb_frame):
            return True
        traceback = inner
    return False


def reraise_if_from_handler() -> None:
    """Raise the exception that is being handled again, if a signal handler raised it."""
    _, error, traceback = sys.exc_info()
    if _came_from_handler(traceback):
        raise  # noqa: PLE0704 - the caller is handling it
    # A generator turns StopIteration into a RuntimeError, and libraries wrap errors in their own.
    cause = error and error.__cause__
    if cause and _came_from_handler(cause.__traceback__):
        raise cause


class suppress:
    """Like `contextlib.suppress`, but a signal handler's exception passes."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: object, traceback: TracebackType | None) -> bool:
        return isinstance(error, self._kinds) and not _came_from_handler(traceback)


def exists(path: str | os.PathLike[str]) -> bool:
    """One system call, inside which no handler's exception can be hidden."""
    return os.access(path, os.F_OK)


def with_signals_blocked(start: Callable[[], R]) -> R:
    """Threads and processes inherit their starter's mask, so those from `start` take no signal."""
    previous = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
        return start()
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, previous)
