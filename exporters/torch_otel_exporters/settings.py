"""Where data goes, resolved from arguments and the standard OTEL_* variables."""

from __future__ import annotations

import marshal
import os
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from .env import Environment, parse_choice, parse_flag, parse_pairs, parse_positive, parse_url
from .records import METRICS, SIGNALS, TRACES, Attributes

T = TypeVar("T")

GRPC, HTTP_PROTOBUF, HTTP_JSON = PROTOCOLS = ("grpc", "http/protobuf", "http/json")
MEGABYTE = 1 << 20
EXIT_TIMEOUT, SPOOL_MB, OUTPUT_MB = 3.0, 256, 1024  # the defaults
# A backlog or a profile conversion may keep the courier this long after the job, and no longer.
LONGEST_STAY = 60
_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


class Endpoint(NamedTuple):
    """Where one signal is sent, and how. `timeout` is in seconds."""

    url: str
    protocol: str = HTTP_PROTOBUF
    headers: tuple[tuple[str, str], ...] = ()
    timeout: float = 10.0
    compression: str = "none"
    insecure: bool = False
    certificate: str | None = None
    client_key: str | None = None
    client_certificate: str | None = None
    wants_deltas: bool = False

    @property
    def address(self) -> str:
        """Host and port alone: the rest of a URL can hold credentials."""
        return urlsplit(self.url if "://" in self.url else f"//{self.url}").netloc.split("@")[-1]

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"


class CourierConfig(NamedTuple):
    """Where a courier delivers, and within what limits. Times are in seconds."""

    endpoints: dict[str, Endpoint]  # by signal
    run_folder: str | None = None
    spool_folder: str = ""
    spool_bytes: int = SPOOL_MB * MEGABYTE
    run_folder_bytes: int = OUTPUT_MB * MEGABYTE
    exit_timeout: float = EXIT_TIMEOUT
    metric_interval: float = 60.0
    # What an app's own providers send is not sent again, though a run folder still gets it.
    app_sends_spans: bool = False
    app_sends_metrics: bool = False
    listener: str | None = None  # a class, as "module:name"; see the `Listener` protocol


class CourierSetup(NamedTuple):
    """All that a courier is told at its start. The numbers of files are inherited descriptors."""

    config: CourierConfig
    resource: Attributes
    journal: int
    checkpoints: int
    watcher: str | None
    watcher_descriptor: int | None
    file_prefix: str  # for the run folder; a successor's sorts after its predecessor's

    def dumps(self) -> bytes:
        endpoints = {name: tuple(value) for name, value in self.config.endpoints.items()}
        config = {**self.config._asdict(), "endpoints": endpoints}
        return marshal.dumps({**self._asdict(), "config": config})

    @classmethod
    def loads(cls, data: bytes) -> CourierSetup:
        fields = marshal.loads(data)
        config = fields.pop("config")
        endpoints = {name: Endpoint._make(value) for name, value in config.pop("endpoints").items()}
        return cls(CourierConfig(endpoints, **config), **fields)


def is_header(name: str, value: str) -> bool:
    return bool(_HEADER_NAME.fullmatch(name)) and value.isascii() and value.isprintable()


def parse_headers(text: str) -> tuple[tuple[str, str], ...]:
    pairs = parse_pairs(text)
    if not all(is_header(*pair) for pair in pairs):
        raise ValueError("must hold valid HTTP header names and values")
    return tuple((key.lower(), value) for key, value in pairs)


def _signal_url(base: str, signal: str) -> str:
    parts = urlsplit(base)
    # People paste the traces URL where the base is meant.
    path = parts.path.rstrip("/").removesuffix("/v1/traces")
    return parts._replace(path=f"{path}/v1/{signal}").geturl()


def resolve_endpoints(
    endpoint: str | None, protocol: str | None, environment: Environment
) -> dict[str, Endpoint]:
    """The OTLP endpoint of each signal that has one. Arguments beat the environment."""
    found = {}
    traces_ask_for_otlp = "otlp" in exporters_named(TRACES, environment)
    for signal in SIGNALS:
        exporters = exporters_named(signal, environment)
        if exporters and "otlp" not in exporters and not (endpoint and signal == TRACES):
            continue
        by_default = traces_ask_for_otlp or "otlp" in exporters
        if resolved := _resolve(signal, endpoint, protocol, environment, by_default):
            found[signal] = resolved
    return found


def exporters_named(signal: str, environment: Environment) -> list[str]:
    return environment.text(f"OTEL_{signal.upper()}_EXPORTER").lower().replace(",", " ").split()


def _resolve(
    signal: str, base: str | None, protocol: str | None, environment: Environment, by_default: bool
) -> Endpoint | None:
    own = f"{_PREFIX}{signal.upper()}_"

    def setting(name: str, parse: Callable[[str], T], default: T) -> T:
        return environment.get(own + name, parse, environment.get(_PREFIX + name, parse, default))

    protocol = protocol or setting("PROTOCOL", parse_choice(*PROTOCOLS), HTTP_PROTOBUF)
    exact = "" if base else environment.get(own + "ENDPOINT", parse_url, "")
    url = exact or base or environment.get(_PREFIX + "ENDPOINT", parse_url, "")
    if not url:
        if not by_default:
            return None
        url = "http://localhost:4317" if protocol == GRPC else "http://localhost:4318"
    if protocol != GRPC:
        scheme = "https" if "://" not in url and urlsplit(f"//{url}").port == 443 else "http"
        url = url if "://" in url else f"{scheme}://{url}"
        url = url if exact else _signal_url(url, signal)
    temporalities = parse_choice("cumulative", "delta", "lowmemory")
    temporality = environment.get(f"{_PREFIX}METRICS_TEMPORALITY_PREFERENCE", temporalities, "")
    return Endpoint(
        wants_deltas=signal == METRICS and temporality in ("delta", "lowmemory"),
        url=url,
        protocol=protocol,
        headers=setting("HEADERS", parse_headers, ()),
        # Milliseconds, as the specification says; the stock Python exporters read seconds.
        timeout=setting("TIMEOUT", parse_positive, 10_000.0) / 1000,
        compression=setting("COMPRESSION", parse_choice("none", "gzip", "deflate"), "none"),
        insecure=setting("INSECURE", parse_flag, False),
        certificate=setting("CERTIFICATE", os.path.abspath, "") or None,
        client_key=setting("CLIENT_KEY", os.path.abspath, "") or None,
        client_certificate=setting("CLIENT_CERTIFICATE", os.path.abspath, "") or None,
    )
