"""Reads and checks the values of environment variables and options.

A parser raises ValueError with the end of a sentence, such as "must be true or false".
"""

import math
import os
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from .descriptors import warn
from .job_signals import reraise_if_from_handler, suppress

T = TypeVar("T")


class Environment:
    """Reads variables, warning once about each bad one and never showing its value."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = os.environ if variables is None else variables
        self._warned: set[str] = set()
        self.asked: set[str] = set()

    def get(self, name: str, parse: Callable[[str], T], default: T) -> T:
        self.asked.add(name)
        text = self._variables.get(name, "").strip()
        if not text:
            return default
        try:
            return parse(text)
        except ValueError as error:
            reraise_if_from_handler()
            if name not in self._warned:
                self._warned.add(name)
                warn(f"ignoring {name}: it {error}")
            return default

    def text(self, name: str) -> str:
        return self.get(name, str, "")

    def resource(self, service_name: str | None, default_name: str) -> dict[str, str]:
        """The resource attributes that the standard variables give."""
        none: tuple[tuple[str, str], ...] = ()
        pairs = self.get("OTEL_RESOURCE_ATTRIBUTES", parse_pairs, none)
        attributes = {"service.name": default_name, **dict(pairs)}
        if name := service_name or self.text("OTEL_SERVICE_NAME"):
            attributes["service.name"] = name
        return attributes


def parse_flag(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return text.lower() in ("1", "true", "yes", "on")


def parse_positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError("must be a positive number")


def parse_choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text.lower()

    return parse


def parse_pairs(text: str) -> tuple[tuple[str, str], ...]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise ValueError("must be a list like key1=value1,key2=value2")
    return tuple((unquote(key.strip()), unquote(value.strip())) for key, _, value in pairs)


def parse_url(text: str) -> str:
    """Accepts an http(s) URL, or host:port as gRPC users write it."""
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"//{text}")
        named = parts.port is not None or bool(parts.scheme)
        valid = named and parts.hostname and parts.scheme in ("", "http", "https")
        if valid and not any(character.isspace() for character in text):
            return text
    raise ValueError("must be a URL such as http://localhost:4318")
