"""What `span()`, `step()` and `profile()` return. Importing this loads no OpenTelemetry."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from .. import safety
from .._torch import untraced
from . import active, decorating

if TYPE_CHECKING:
    from .session import Session

F = TypeVar("F", bound=Callable[..., Any])
_getframe = sys._getframe
_Generator = int | None


def _generator(frame: FrameType) -> _Generator:
    """The address of a generator's frame. The frame itself would keep its callers alive."""
    is_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    return id(frame) if is_generator else None


class _Entered(Protocol):
    """What a scope has opened: a span, a step or a window."""

    def leave(self, error: BaseException | None) -> None: ...


class Scope:
    """A context manager that can also decorate a function. It always yields None.

    Yielding an object crashes Dynamo (2.13) when the graph breaks inside the block. One scope
    can be open in several tasks or generators at once.
    """

    __slots__ = ("_argument", "_enter", "_entries")

    @untraced.mark
    def __init__(self, enter: Callable[[Session, Any], _Entered | None], argument: Any) -> None:
        self._enter, self._argument = enter, argument
        self._entries: list[tuple[_Entered | None, _Generator]] = []

    @untraced.mark
    def __enter__(self) -> None:
        entered, session = None, active.session
        generator = _generator(_getframe(1)) if self._entries else None
        try:
            if session is not None and not untraced.is_tracing():
                try:
                    entered = self._enter(session, self._argument)
                except Exception:
                    safety.record_error(self._enter.__name__)
            self._entries.append((entered, generator))
        except BaseException:  # from a signal handler, so the program will not call __exit__
            if entered is not None:
                self._entries[:] = [entry for entry in self._entries if entry[0] is not entered]
                entered.leave(None)
            raise

    @untraced.mark
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        entries = self._entries
        entry = self._own_entry(_getframe(1)) if entries[0] is not entries[-1] else entries[0]
        try:
            if entry[0] is not None:
                entry[0].leave(error)
        except Exception:
            safety.record_error(type(entry[0]).__name__)
        finally:
            entries.remove(entry)

    def _own_entry(self, frame: FrameType) -> tuple[_Entered | None, _Generator]:
        """The current span tells tasks and threads apart, but not generators, which share it."""
        from .context import current_span

        current: object = current_span()
        entries, generator = self._entries[::-1], _generator(frame)
        own = (entry for entry in entries if generator and entry[1] == generator)
        others = (entry for entry in entries if entry[1] is None and entry[0] is current)
        first = (entry for entry in reversed(entries) if entry[1] is None)
        return next(itertools.chain(own, others, first), entries[0])

    def __call__(self, function: F) -> F:
        new_scope = functools.partial(_new_scope, self._enter, self._argument)
        return cast(F, decorating.wrap(function, new_scope))

    def __reduce__(self) -> tuple[type[Scope], tuple[Any, ...]]:
        return Scope, (self._enter, self._argument)


class NativeScope(Scope):
    """The tap gives this class methods of its own, which call those above unless a block is plain."""

    __slots__ = ()


untraced.treat_as_nullcontext(Scope, NativeScope)


def enter_step(session: Session, number: int | None) -> Any:
    return session.host.steps.begin(number)


def enter_span(session: Session, name_and_attributes: tuple[str, Any]) -> Any:
    return session.enter_span(*name_and_attributes)


# Makes the scope of a step() or a span(); once the tap is loaded, a `NativeScope`.
new_block: Callable[[Any, Any], Scope] = Scope


@untraced.mark
def _new_scope(enter: Callable[[Session, Any], _Entered | None], argument: Any) -> Scope:
    if untraced.is_dynamo_compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    may_be_plain = enter in (enter_step, enter_span) and not untraced.is_tracing()
    return (new_block if may_be_plain else Scope)(enter, argument)
