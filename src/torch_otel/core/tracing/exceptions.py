"""An exception as text, in bounded time however many spans it passes through.

`traceback.format_exception` reads every frame and checks every source file at each call, and hides
what a signal handler raises meanwhile.
"""

import itertools
import traceback
from types import TracebackType

from torch_otel_exporters import job_signals

from ..._torch import literals
from ...user_code import is_users_file

_MAX_FRAMES, _MAX_RELATED, _MAX_NESTING = 200, 4, 3
_last_described = 0  # the id() of a traceback; the object itself would keep its frames alive


def type_name(error: BaseException) -> str:
    kind = type(error)
    prefix = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return prefix + kind.__qualname__


def message(error: BaseException, shows_text: bool) -> str:
    """Dynamo's own errors quote the values that it traced, which the user never chose to show."""
    quotes_values = type(error).__module__.startswith("torch._dynamo") and not shows_text
    with job_signals.suppress(Exception):  # the user's own __str__
        return literals.hide_in_message(str(error)) if quotes_values else str(error)
    return ""


def location(error: BaseException) -> str | None:
    """The innermost line in the user's own code that the exception has passed."""
    found, entry = None, error.__traceback__
    while entry:
        if is_users_file(file := entry.tb_frame.f_code.co_filename):
            found = f"{file}:{entry.tb_lineno}"
        entry = entry.tb_next
    return found


def _frames(error: BaseException) -> str:
    """The innermost frames, or the outermost if an inner span has just described the rest."""
    entries: list[TracebackType] = []
    entry, is_known = error.__traceback__, False
    while entry and not (is_known and len(entries) == _MAX_FRAMES):
        is_known = is_known or id(entry) == _last_described
        entries.append(entry)
        entry = entry.tb_next
    codes = ((shown.tb_frame.f_code, shown.tb_lineno) for shown in entries[-_MAX_FRAMES:])
    places = [(code.co_filename, line or 0, code.co_name, None) for code, line in codes]
    return "".join(traceback.format_list(places)) + (
        "  [deeper frames left out]\n" if entry else ""
    )


def _describe(error: BaseException, nesting: int, shows_text: bool) -> str:
    lines = [
        f"{type_name(error)}: {message(error, shows_text)}",
        *map(str, getattr(error, "__notes__", ())),
    ]
    text = "Traceback (most recent call last):\n" + _frames(error) + "\n".join(lines) + "\n"
    if not nesting:
        return text
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        text = f"{_describe(earlier, nesting - 1, shows_text)}\nThe above exception led to this one:\n\n{text}"
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        members = itertools.islice(error.exceptions, _MAX_RELATED)  # type: ignore[attr-defined]
        text += "".join(
            f"\nIn the group:\n{_describe(m, nesting - 1, shows_text)}" for m in members
        )
    return text


def stack_trace(error: BaseException, shows_text: bool) -> str:
    global _last_described
    text, _last_described = _describe(error, _MAX_NESTING, shows_text), id(error.__traceback__)
    return text
