"""Torch's settings that remedies use, and the Python that sets them. None of them drops a guard."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

DYNAMIC = "torch.compiler.config.dynamic_sources"
UNBACKED = "torch.compiler.config.unbacked_sources"
LIMIT = "torch._dynamo.config.recompile_limit"
DUCK_SIZING = "torch.fx.experimental._config.use_duck_shape"
SCALARS = "torch._dynamo.config.capture_scalar_outputs"
OUTPUT_SHAPES = "torch._dynamo.config.capture_dynamic_output_shape_ops"
LOGGING = "torch._dynamo.config.reorderable_logging_functions"
RECURRENT = "torch._dynamo.config.allow_rnn"
_BUILDER = "torch._dynamo.variables.builder"
_MOST_SOURCES = 4  # Up to this many sources are listed one by one.
DEFAULT_RECOMPILE_LIMIT = 8  # an imported log does not say which limit was in force


class Setting(NamedTuple):
    name: str
    value: str  # Python, or for a list of sources, its entries with commas between them


def exists(name: str) -> bool:
    """In the torch that this process has loaded."""
    module, _, attribute = name.rpartition(".")
    return hasattr(sys.modules.get(module), attribute)


def is_listed(name: str, source: str, dimension: int) -> bool:
    """Whether a list of sources has this one. Before torch 2.13 an entry names no dimension."""
    builder = sys.modules[_BUILDER]
    check = getattr(builder, "is_dynamic_source" if name == DYNAMIC else "is_unbacked_source", None)
    return bool(check and check(*(source, dimension)[: check.__code__.co_argcount]))


def listing(name: str, sources: Sequence[tuple[str, int | None]]) -> Setting | None:
    """For these sources and dimensions. Many that differ only by an index become one expression."""
    takes_dimensions = hasattr(sys.modules.get(_BUILDER), "_parse_source_entry")
    if not exists(name) or any(not source or set(source) & set(", ") for source, _ in sources):
        return None
    entries = []
    for source, dimension in sources:
        # Torch also tries each entry as a regular expression, and raises if it is not a valid one.
        is_plain = re.fullmatch(r"(?:\[\d+\]|\['\w+'\]|[\w.])+", source)
        if len(sources) > _MOST_SOURCES or not is_plain:
            source = re.sub(r"\\\[('?)\d+'?\\\]", r"\\[\1[0-9]+\1\\]", re.escape(source)) + "$"
        entries.append(source + f":{dimension}" * (takes_dimensions and dimension is not None))
    return Setting(name, ",".join(dict.fromkeys(entries)))


def merged(settings: Iterable[Setting]) -> list[Setting]:
    """One for each name. An unbacked size is dynamic too, and the highest limit counts."""
    values: dict[str, list[str]] = {}
    for name, value in settings:
        values.setdefault(name, []).extend(
            value.split(",") if name in (DYNAMIC, UNBACKED) else [value]
        )
    if LIMIT in values:
        values[LIMIT] = [max(values[LIMIT], key=int)]
    if DYNAMIC in values:
        values[DYNAMIC] = [
            entry for entry in values[DYNAMIC] if entry not in values.get(UNBACKED, ())
        ]
    return [
        Setting(name, ",".join(dict.fromkeys(entries)))
        for name, entries in values.items()
        if entries
    ]


def code(settings: Iterable[Setting]) -> list[str]:
    """Lines of Python that need only `import torch`."""
    lines = []
    for name, value in merged(settings):
        if name in (DYNAMIC, UNBACKED):
            lines.append(f"{name} += {',' + value!r}")
        elif name == DUCK_SIZING:
            lines += [f"import {name.rpartition('.')[0]}", f"{name} = {value}"]
        else:
            lines.append(f"{name}.update([{value}])" if name == LOGGING else f"{name} = {value}")
    return lines
