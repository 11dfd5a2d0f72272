"""What broke a graph, read from torch's message, and the remedy for the common kinds."""

import re

from ..._torch import settings
from ..._torch.settings import Setting
from ...user_code import is_users_file
from .remedies import Remedy, by_setting

_CHECK_OUTSIDE = Remedy(
    "change_definition",
    "Python must wait for the tensor here. If this only checks the values, check the function's "
    "result after the call. If it chooses between two tensors, use `torch.where(condition, a, b)`",
)
_LOG_OUTSIDE = Remedy(
    "change_definition", "Return what you log, and log it after the compiled call"
)
_READ_OUTSIDE = Remedy(
    "change_definition", "Read the clock before and after the compiled call, and not inside it"
)
# For each kind: torch's words from 2.8 to 2.16, the subject if they do not give it, and the remedy.
_KINDS: list[tuple[str, str, Setting | Remedy | None]] = [
    # A print that torch moves out of the graph loses its keyword arguments.
    (r"operator `print`.*has_kwargs False", "print", Setting(settings.LOGGING, "print")),
    (r"operator `print`", "print", _LOG_OUTSIDE),
    (r"`_?warnings\.warn`", "warnings.warn", _LOG_OUTSIDE),
    (r"logging\.Logger method", "logging", _LOG_OUTSIDE),
    (r"Tensor\.item\(\)", ".item()", Setting(settings.SCALARS, "True")),
    (r"_local_scalar_dense", "reading a tensor's values", Setting(settings.SCALARS, "True")),
    (r"(?s)Dynamic shape operator.*?`aten\.(\w+)", "", Setting(settings.OUTPUT_SHAPES, "True")),
    (r"RNN, GRU, or LSTM", "a recurrent module", Setting(settings.RECURRENT, "True")),
    (r"Data-dependent branching", "a condition on a tensor", _CHECK_OUTSIDE),
    (r"(?:the builtin|breaks on) `(time\.(?:time|perf_counter|monotonic)\w*)", "", _READ_OUTSIDE),
    (r"(?:the (?:Python )?builtin|builtin operator|the function) `([\w.]*\w)", "", None),
]


def of_a_break(message: str, file: str | None) -> tuple[str | None, Remedy | None]:
    """The subject and the remedy. Only a setting reaches a line in a library."""
    message = message[:2000].partition("Hint: ")[0]  # hints mention other kinds
    for pattern, subject, remedy in _KINDS:
        if found := re.search(pattern, message):
            if isinstance(remedy, Setting):
                return subject or found[1], by_setting(remedy)
            return subject or found[1], remedy if file and is_users_file(file) else None
    return None, None
