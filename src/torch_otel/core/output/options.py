"""The options of `instrument()`: arguments first, then TORCH_OTEL_* variables, then defaults."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from torch_otel_exporters import env, job_signals, settings
from torch_otel_exporters.env import Environment

DEFAULT_FOLDER = "torch-otel-runs"
MIN_SPANS = 50


def number_parser(kind: type, least: float, most: float = math.inf, zero: bool = False) -> Any:
    noun = "a whole number" if kind is int else "a number"
    extent = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            job_signals.reraise_if_from_handler()
            value = math.nan
        if not (least <= value <= most and value < math.inf) and not (zero and value == 0):
            raise ValueError(f"must be {'0 or ' if zero else ''}{noun} {extent}")
        return value

    return parse


def _text(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("must be printable text that is not empty")
    return text


def _folder(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(_text(text)))
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError("must be a folder, not a file")
    return path


def _option(default: Any, types: tuple[type, ...], parse: Callable[[str], Any]) -> Any:
    return field(default=default, metadata={"types": types, "parse": parse})


_TEXT, _PATH, _INT, _REAL, _FLAG = (str,), (str, os.PathLike), (int,), (int, float), (bool,)
parse_max_spans = number_parser(int, MIN_SPANS, zero=True)


@dataclass(frozen=True)
class Options:
    """Each field has its default, the types of its argument, and the parser of its variable."""

    service_name: str | None = _option(None, _TEXT, _text)
    endpoint: str | None = _option(None, _TEXT, env.parse_url)
    protocol: str | None = _option(None, _TEXT, env.parse_choice(*settings.PROTOCOLS))
    output_dir: str | None = _option(None, _PATH, _folder)
    run_id: str | None = _option(None, _TEXT, _text)
    capture_values: bool = _option(True, _FLAG, env.parse_flag)
    capture_text: bool = _option(False, _FLAG, env.parse_flag)
    span_budget: float = _option(0.01, _REAL, number_parser(float, 0, 1))
    max_spans: int = _option(5000, _INT, parse_max_spans)
    detail_ranks: int = _option(8, _INT, number_parser(int, 1))
    max_compilations: int = _option(256, _INT, number_parser(int, 1))
    auto_steps: bool = _option(True, _FLAG, env.parse_flag)
    device_time: bool = _option(True, _FLAG, env.parse_flag)
    sample_stacks: bool = _option(True, _FLAG, env.parse_flag)
    native_tap: bool = _option(True, _FLAG, env.parse_flag)
    tap_wait: float = _option(60.0, _REAL, number_parser(float, 0))
    profile_every: int = _option(0, _INT, number_parser(int, 0))
    profile_slow_steps: bool = _option(False, _FLAG, env.parse_flag)
    profile_steps: int = _option(1, _INT, number_parser(int, 1))
    profile_seconds: float = _option(10.0, _REAL, number_parser(float, 0.01))
    exit_timeout: float = _option(settings.EXIT_TIMEOUT, _REAL, number_parser(float, 0))
    spool_dir: str | None = _option(None, _PATH, _folder)
    spool_mb: float = _option(float(settings.SPOOL_MB), _REAL, number_parser(float, 0.01))
    output_mb: float = _option(float(settings.OUTPUT_MB), _REAL, number_parser(float, 0.01))

    @classmethod
    def resolve(cls, arguments: dict[str, Any], environment: Environment) -> Options:
        """Raises on a bad argument; a bad variable gives a warning and the default."""
        values: dict[str, Any] = {}
        for option in fields(cls):
            name, given = option.name, arguments.get(option.name)
            types, parse = option.metadata["types"], option.metadata["parse"]
            if given is None:
                values[name] = environment.get(f"TORCH_OTEL_{name.upper()}", parse, option.default)
                continue
            if not isinstance(given, types) or (isinstance(given, bool) and types != _FLAG):
                wanted = " or ".join(kind.__name__ for kind in types)
                raise TypeError(f"{name} must be {wanted}, not {type(given).__name__}")
            try:
                values[name] = parse(os.fspath(given) if types == _PATH else str(given))
            except ValueError as error:
                job_signals.reraise_if_from_handler()
                raise ValueError(f"{name} {error}") from None
        return cls(**values)
