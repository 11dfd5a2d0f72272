"""The one session of this process, or None. Importing this loads neither it nor OpenTelemetry."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import safety
from .._torch import untraced

if TYPE_CHECKING:
    from .session import Session

session: Session | None = None
openers: dict[str, Callable[[Any], Any]] = {}  # the session's; see `Services.openers`


def replace(new: Session | None) -> Session | None:
    """Returns the session that was active."""
    global session, openers
    old, session, openers = session, new, new.services.openers if new else {}
    return old


@untraced.mark
def _before_fork() -> None:
    if session:
        safety.shielded(session.services.steps.keep_steps_with_spans)()


@untraced.mark
def _after_fork() -> None:
    if session:
        safety.shielded(session.after_fork)()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
