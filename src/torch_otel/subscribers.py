"""How one part of a session tells any number of others that something has happened."""

from collections.abc import Callable
from typing import Generic, ParamSpec

from . import safety

P = ParamSpec("P")


class Subscribers(dict[Callable[..., object], None], Generic[P]):
    """Functions to call, in the order in which they were added. Any thread may change them.

    It is a dict so that a hot path can skip an idle one with a single truth test.
    """

    def add(self, subscriber: Callable[P, object]) -> None:
        self[subscriber] = None

    def include(self, subscriber: Callable[P, object], wanted: bool) -> None:
        if wanted:
            self[subscriber] = None
        else:
            self.pop(subscriber, None)

    def notify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """One subscriber's failure does not keep the news from the others."""
        for subscriber in list(self):
            try:
                subscriber(*args, **kwargs)
            except Exception:
                safety.record_error(getattr(subscriber, "__qualname__", "a subscriber"))
