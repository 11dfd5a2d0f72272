"""Turn any object into an attribute value that OTLP and the backends accept."""

import enum
import math
import os
from collections.abc import Mapping
from typing import Any

from .job_signals import reraise_if_from_handler
from .records import Attributes

MAX_TEXT = 8192
MAX_ITEMS = 128
_INT64 = range(-(2**63), 2**63)
# str() of any other object might print a tensor inside it, and so wait for a device.
_PRINTABLE_MODULES = frozenset({"datetime", "decimal", "fractions", "ipaddress", "uuid"})
_PRINTABLE_TYPES = frozenset({"builtins.complex", "builtins.range", "torch.device", "torch.dtype"})


def clean_text(text: str, limit: int = MAX_TEXT) -> str:
    if len(text) > limit:
        text = text[:limit]
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def clean_attributes(attributes: Mapping[Any, Any], limit: int = MAX_TEXT) -> Attributes:
    cleaned = {}
    for key, value in attributes.items():
        name = clean_text(key, 256) if type(key) is str else str(clean(key, 256))[:256]
        if name and value is not None:
            cleaned[name] = clean(value, limit)
    return cleaned


def clean(value: Any, limit: int = MAX_TEXT) -> Any:
    """A str, bool, 64-bit int, finite float, or a list of one of those. No value makes it raise."""
    kind = type(value)
    if kind is bool or (kind is int and value in _INT64):
        return value
    if kind is str:
        return clean_text(value, limit)
    try:
        if isinstance(value, (list, tuple, set, frozenset)):
            return _array(value, limit)
        if _is_array(value) and _on_host(value) and value.ndim == 1 and len(value) <= MAX_ITEMS:
            return _array(value.tolist(), limit)
        return _scalar(value, limit)
    except Exception:
        reraise_if_from_handler()
        return f"<{type(value).__name__}>"


def is_builtin(value: Any) -> bool:
    """Whether cleaning this value runs no other library's code."""
    items = value if type(value) in (list, tuple) else (value,)
    return all(type(item) in (str, bytes, bool, int, float, type(None)) for item in items)


def _array(values: Any, limit: int) -> list[Any]:
    items = [_scalar(item, limit) for item, _ in zip(values, range(MAX_ITEMS), strict=False)]
    kinds = {type(item) for item in items}
    if len(kinds) > 1:
        items = [float(item) if kinds == {int, float} else str(item) for item in items]
    if str not in kinds:
        return items
    share = max(limit // len(items), min(limit, 512))
    return [item[:share] for item in items]


def _is_array(value: Any) -> bool:
    """The class is asked, because a tracer's proxy records every attribute that is read from it."""
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def _on_host(array: Any) -> bool:
    """A subclass of a tensor may be fake or spread over ranks, so it is never read."""
    kind = type(array)
    is_plain_tensor = kind.__name__ in ("Tensor", "Parameter") and str(array.device) == "cpu"
    return is_plain_tensor or kind.__module__.partition(".")[0] == "numpy"


def _scalar(value: Any, limit: int, depth: int = 0) -> Any:
    if isinstance(value, enum.Enum):
        return clean_text(value.name, limit)
    if isinstance(value, str):
        return clean_text(value if type(value) is str else "".join(value[:limit]), limit)
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        value = int(value)
        if value in _INT64:
            return value
        # Python refuses to print an integer of more than 4,300 digits.
        return str(value) if value.bit_length() < 4096 else f"<{value.bit_length()}-bit integer>"
    if isinstance(value, float):
        # Jaeger's query API fails on a whole trace that holds one NaN.
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, (bytes, bytearray)):
        return bytes(value[:limit]).decode("utf-8", "replace")
    if isinstance(value, os.PathLike):
        return _scalar(os.fspath(value), limit)
    if isinstance(value, (Mapping, list, tuple)) and depth < 3:
        return clean_text(_describe_container(value, limit, depth + 1), limit)
    kind = type(value)
    if _is_array(value) and depth < 4:
        shape = list(value.shape)
        if _on_host(value) and math.prod(shape) == 1:
            return _scalar(value.item(), limit, 4)
        device = getattr(value, "device", "cpu")
        return f"{kind.__name__}(shape={shape}, dtype={value.dtype}, device={device})"
    printable = f"{kind.__module__}.{kind.__name__}" in _PRINTABLE_TYPES
    if value is None or printable or kind.__module__ in _PRINTABLE_MODULES:
        return clean_text(str(value), limit)
    return f"<{kind.__name__}>"


def _describe_container(value: Any, limit: int, depth: int) -> str:
    first = [item for item, _ in zip(value, range(32), strict=False)]
    more = ", ..." if len(value) > len(first) else ""
    if isinstance(value, Mapping):
        pairs = (f"{_scalar(k, limit, depth)}: {_scalar(value[k], limit, depth)}" for k in first)
        return "{" + ", ".join(pairs) + more + "}"
    return "[" + ", ".join(str(_scalar(item, limit, depth)) for item in first) + more + "]"
