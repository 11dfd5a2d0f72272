"""Results that several finders share. The courier reports again and again, and must let them go."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
_cached: list[Any] = []


def remember(most: int = 2) -> Callable[[F], F]:
    """Keep a function's latest results. Two are enough for a function of a run, as in a diff."""

    def decorate(function: F) -> Any:
        _cached.append(functools.lru_cache(maxsize=most)(function))
        return _cached[-1]

    return decorate


def forget_all() -> None:
    for function in _cached:
        function.cache_clear()
