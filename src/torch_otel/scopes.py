"""`span()`, `step()` and `profile()`: blocks that cost nothing until `instrument()` is called."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

from ._torch import untraced
from .core import scope
from .core.scope import Scope

if TYPE_CHECKING:
    from .core.session import Session


def _enter_profile(session: Session, record_shapes: bool) -> Any:
    from .adapters.profile.adapter import Profiles

    profiles = session.adapter(Profiles)
    return profiles and profiles.windows.enter(record_shapes)


# While Dynamo traces, each of these returns a bare nullcontext(). It is the only context manager
# that keeps every operator in the graph when the block holds a graph break.


@untraced.mark
def span(name: str, attributes: Mapping[str, Any] | None = None) -> Scope:
    """A span around a block or a function. Inside compiled code it records nothing."""
    if untraced.is_dynamo_compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    if not isinstance(name, str):
        raise TypeError(f'span() takes a name, as in span("load"), not {type(name).__name__}')
    if attributes is not None and not isinstance(attributes, Mapping):
        raise TypeError(f"attributes must be a mapping, not {type(attributes).__name__}")
    new_block = Scope if untraced.is_tracing() else scope.new_block
    return new_block(scope.enter_span, (name, attributes))


@untraced.mark
def step(number: SupportsIndex | None = None) -> Scope:
    """One training step or request. Without a number, it is the one after the last."""
    if untraced.is_dynamo_compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    if untraced.is_tracing():  # the number may be symbolic, and reading it would fix its value
        return Scope(scope.enter_step, number if type(number) is int else None)
    if number is not None and type(number) is not int:
        if not hasattr(number, "__index__"):
            raise TypeError(f"step() takes a whole number or nothing, not {type(number).__name__}")
        # Reading a tensor from a GPU would wait for the device, so such a step is counted instead.
        on_host = str(getattr(number, "device", "cpu")) == "cpu"
        number = operator.index(number) if on_host else None
    return scope.new_block(scope.enter_step, number)


@untraced.mark
def profile(*, record_shapes: bool = False) -> Scope:
    """A Kineto window. Its operators and kernels become spans under the spans that were open."""
    if untraced.is_dynamo_compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    return Scope(_enter_profile, record_shapes)
