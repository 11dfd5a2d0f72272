"""Replacements of torch's attributes that can be undone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch_otel_exporters import job_signals

from .. import safety
from . import untraced

_ABSENT = object()


class Patches:
    """Remembers each replacement, and which named features could be hooked."""

    def __init__(self) -> None:
        self.active = True
        self.status: dict[str, str | None] = {}  # each feature's problem, if it has one
        self._made: list[tuple[Any, str, Any, Any]] = []

    @contextlib.contextmanager
    def feature(self, name: str) -> Iterator[None]:
        """If this torch lacks something that the block needs, only this feature turns off."""
        before = len(self._made)
        try:
            yield
            self.status[name] = None
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            job_signals.reraise_if_from_handler()
            self._undo(before)
            self.status[name] = str(error)
            safety.say_once(f"{name} cannot be recorded with this version of torch ({error})")

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        getattr(owner, name)  # This raises if the attribute does not exist in this torch.
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), replacement))
        setattr(owner, name, replacement)

    def observe(
        self,
        owner: Any,
        name: str,
        before: Callable[..., Any] | None = None,
        after: Callable[..., Any] | None = None,
    ) -> Any:
        """Call `before(*args)` and `after(result, what_before_gave, *args)` around a function."""
        original = getattr(owner, name)
        before = before and safety.shielded(before)
        after = after and safety.shielded(after)

        @functools.wraps(original)
        @untraced.mark_frame_only
        def observed(*args: Any, **kwargs: Any) -> Any:
            # Another tool may have wrapped us, and then we stay in place after undo().
            if not self.active:
                return original(*args, **kwargs)
            state = before(*args, **kwargs) if before else None
            result = original(*args, **kwargs)
            if after:
                after(result, state, *args, **kwargs)
            return result

        self._replace_with_wrapper(owner, name, observed)
        return observed

    def surround(
        self, owner: Any, name: str, enter: Callable[..., Any], leave: Callable[[Any], object]
    ) -> None:
        """Call `enter` with the arguments before a function, and `leave` with its result after, come what may."""
        original = getattr(owner, name)
        enter, leave = safety.shielded(enter), safety.shielded(leave)

        @functools.wraps(original)
        @untraced.mark_frame_only
        def surrounded(*args: Any, **kwargs: Any) -> Any:
            state = enter(*args, **kwargs) if self.active else None
            try:
                return original(*args, **kwargs)
            finally:
                if state is not None:
                    leave(state)

        self._replace_with_wrapper(owner, name, surrounded)

    def _replace_with_wrapper(self, owner: Any, name: str, wrapper: Any) -> None:
        """Pickle must find a wrapper under its own name, or cloudpickle copies it with our state."""
        if isinstance(owner, type):
            wrapper.__module__ = owner.__module__
            wrapper.__qualname__ = f"{owner.__qualname__}.{name}"
        elif isinstance(owner, ModuleType):
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        self.replace(owner, name, wrapper)

    def undo(self) -> None:
        self.active = False
        self._undo(0)

    def _undo(self, keep: int) -> None:
        while len(self._made) > keep:
            owner, name, original, replacement = self._made.pop()
            if vars(owner).get(name) is replacement:
                if original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
