"""One OTLP request over HTTP or gRPC, and what its answer means.

The stock exporters say only "failed". Spooling, splitting and counting need the status, the
Retry-After time and the partial-success count, so the request is made here.
"""

import contextlib
import email.utils
import enum
import gzip
import json
import re
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from ..settings import GRPC, HTTP_JSON, Endpoint
from . import otlp_proto

_RETRY_STATUSES = frozenset({429, 502, 503, 504})
_UNSUPPORTED_STATUSES = frozenset({404, 405, 501})
_RETRY_CODES = {
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
}
_TOO_LARGE = re.compile(r"too large|larger than max|exceeds .*(size|burst)", re.IGNORECASE)
_SPEAKS_HTTP = "it speaks HTTP, not gRPC; set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or use the gRPC port (4317)"
_SPEAKS_GRPC = (
    "it speaks gRPC, not HTTP; set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use the HTTP port (4318)"
)
_HAS_NO_TLS = "it does not speak TLS; begin the endpoint with http://"
# What the libraries say of a port that speaks something else.
_MISMATCHES = {
    r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": _HAS_NO_TLS,
    r"http1\.x server|Expected SETTINGS frame|Failed parsing HTTP/2": _SPEAKS_HTTP,
    r"BadStatusLine\(.\\x00\\x00": _SPEAKS_GRPC,
}


class Verdict(enum.Enum):
    """What an answer means for the request that was sent."""

    ACCEPTED = enum.auto()
    RETRY = enum.auto()
    TOO_LARGE = enum.auto()
    UNSUPPORTED = enum.auto()
    REFUSED = enum.auto()


class Answer(NamedTuple):
    """An endpoint's answer, in terms that are the same for HTTP and gRPC."""

    verdict: Verdict
    cause: str = ""  # a few fixed words, such as "HTTP 401"
    detail: str = ""  # the server's own words, without our credentials
    rejected: int = 0
    retry_after: float = 0.0

    def describe(self) -> str:
        return f"{self.cause}: {self.detail}" if self.detail else self.cause


_UNREADABLE_TLS_FILE = Answer(Verdict.RETRY, "a TLS certificate or key file cannot be read")


class Transport(Protocol):
    """A connection to one signal's endpoint, which takes OTLP protobuf requests."""

    def send(self, body: bytes) -> Answer: ...


def connect(signal: str, endpoint: Endpoint) -> Transport:
    return _Grpc(signal, endpoint) if endpoint.protocol == GRPC else _Http(signal, endpoint)


def _printable(text: str, endpoint: Endpoint) -> str:
    """A server's message as one short line. Some servers echo the token that they refused."""
    url = urlsplit(endpoint.url)
    secrets = [value for _, value in (*endpoint.headers, *parse_qsl(url.query))]
    secrets += [word for secret in secrets for word in secret.split()[1:]]
    if url.username or url.password:
        secrets += [unquote(url.username or ""), unquote(url.password or "")]
        text = re.sub(r"Basic \S+", "***", text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:200]


def _mismatch(error_text: str, endpoint: Endpoint) -> str:
    found = (advice for pattern, advice in _MISMATCHES.items() if re.search(pattern, error_text))
    other_port, protocol = (":4318", "HTTP") if endpoint.protocol == GRPC else (":4317", "gRPC")
    hint = f"that port is usually OTLP over {protocol}; check OTEL_EXPORTER_OTLP_PROTOCOL"
    return next(found, hint if endpoint.address.endswith(other_port) else "")


def _partial_success(signal: str, body: bytes) -> dict[str, Any]:
    """Raises ValueError or DecodeError unless the body is an OTLP response."""
    if body.lstrip().startswith(b"{") and body.rstrip().endswith(b"}"):
        response = json.loads(body)
        if response and "partialSuccess" not in response:
            raise ValueError
        return dict(response.get("partialSuccess") or {})
    message = otlp_proto.RESPONSES[signal].FromString(body)
    if body and not message.HasField("partial_success"):
        raise ValueError
    return {field.json_name: value for field, value in message.partial_success.ListFields()}


def _accepted(signal: str, body: bytes, endpoint: Endpoint) -> Answer:
    try:
        partial = _partial_success(signal, body)
        rejected = sum(int(value) for key, value in partial.items() if key.startswith("rejected"))
    except (ValueError, TypeError, DecodeError):
        if re.search(rb"(?i)<(!doctype )?html", body[:1024]):  # it will have stored nothing
            detail = "a proxy's login page, or a backend's UI in place of its OTLP port"
            return Answer(Verdict.RETRY, "the answer is a web page, not OTLP", detail)
        detail = _printable(body[:1024].decode("utf-8", "replace"), endpoint)
        return Answer(Verdict.REFUSED, "the answer is not OTLP", detail)
    message = _printable(str(partial.get("errorMessage", "")), endpoint)
    return Answer(Verdict.ACCEPTED, "partial success", message, rejected)


def _retry_delay(trailers: Any) -> float | None:
    """The seconds in a gRPC status's RetryInfo, if it has one."""
    info = error_details_pb2.RetryInfo()
    for key, value in trailers or ():
        with contextlib.suppress(DecodeError):
            if key == "grpc-status-details-bin":
                if any(part.Unpack(info) for part in status_pb2.Status.FromString(value).details):
                    return float(info.retry_delay.ToNanoseconds() / 1e9)
            elif key == "google.rpc.retryinfo-bin":
                return float(info.FromString(value).retry_delay.ToNanoseconds() / 1e9)
    return None


def _retry_after(header: str) -> float:
    with contextlib.suppress(ValueError):
        return float(int(header))
    with contextlib.suppress(ValueError, TypeError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


class _Http:
    """OTLP over HTTP, with a protobuf or a JSON body."""

    def __init__(self, signal: str, endpoint: Endpoint) -> None:
        import requests

        self._requests = requests
        self._signal, self._endpoint = signal, endpoint
        self._session = requests.Session()
        as_json = endpoint.protocol == HTTP_JSON
        self._headers = {
            "user-agent": "torch-otel",
            **dict(endpoint.headers),
            "content-type": "application/json" if as_json else "application/x-protobuf",
        }
        if endpoint.compression != "none":
            self._headers["content-encoding"] = endpoint.compression
        identity: Any = (endpoint.client_certificate, endpoint.client_key)
        # This is done once, since looking for proxies in the environment is slower than a request.
        self._settings = self._session.merge_environment_settings(
            endpoint.url,
            proxies={},
            stream=False,
            verify=endpoint.certificate or True,
            cert=identity if endpoint.client_certificate else None,
        )

    def send(self, body: bytes) -> Answer:
        endpoint, requests = self._endpoint, self._requests
        if endpoint.protocol == HTTP_JSON:
            body = otlp_proto.to_json(self._signal, body)
        if endpoint.compression != "none":
            body = gzip.compress(body, 1) if endpoint.compression == "gzip" else zlib.compress(body)
        try:
            request = requests.Request("POST", endpoint.url, self._headers, data=body)
            response = self._session.send(
                self._session.prepare_request(request),
                timeout=endpoint.timeout,
                # A followed 302 becomes a GET, whose 200 would pass for delivery.
                allow_redirects=False,
                **self._settings,
            )
        except requests.exceptions.SSLError as error:
            return Answer(Verdict.RETRY, "TLS handshake failed", _mismatch(repr(error), endpoint))
        except requests.Timeout:
            return Answer(Verdict.RETRY, "timed out")
        except requests.RequestException as error:
            # The exception's text holds the URL, and so perhaps credentials.
            return Answer(Verdict.RETRY, "connection failed", _mismatch(repr(error), endpoint))
        except OSError:
            return _UNREADABLE_TLS_FILE
        return self._interpret(response)

    def _interpret(self, response: Any) -> Answer:
        status = response.status_code
        if 200 <= status < 300:
            return _accepted(self._signal, response.content, self._endpoint)
        cause = f"HTTP {status}"
        if status in _RETRY_STATUSES:
            wait = _retry_after(response.headers.get("retry-after", ""))
            return Answer(Verdict.RETRY, cause, retry_after=wait)
        detail = _printable(response.content[:65536].decode("utf-8", "replace"), self._endpoint)
        if status == 413 or _TOO_LARGE.search(detail):  # the Collector says this with a 400
            return Answer(Verdict.TOO_LARGE, cause, detail)
        unsupported = status in _UNSUPPORTED_STATUSES
        if unsupported and not urlsplit(self._endpoint.url).path.endswith(f"/v1/{self._signal}"):
            detail = f"an endpoint for one signal is used as it is, and usually ends in /v1/{self._signal}"
        return Answer(Verdict.UNSUPPORTED if unsupported else Verdict.REFUSED, cause, detail)


class _Grpc:
    """OTLP over gRPC. Requests are already encoded, so no generated stub is needed."""

    def __init__(self, signal: str, endpoint: Endpoint) -> None:
        import grpc

        self._grpc = grpc
        self._signal, self._endpoint = signal, endpoint
        self._channel: Any = None

    def _open_channel(self) -> Any:
        grpc, endpoint = self._grpc, self._endpoint
        compressions = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
        compression = compressions.get(endpoint.compression)
        # A pool of its own, so that a new channel does not inherit an old one's backoff.
        options = [("grpc.use_local_subchannel_pool", 1)]
        plain = endpoint.url.startswith("http://") if "://" in endpoint.url else endpoint.insecure
        if plain:
            return grpc.insecure_channel(endpoint.address, options, compression)
        files = (endpoint.certificate, endpoint.client_key, endpoint.client_certificate)
        contents = [Path(file).read_bytes() if file else None for file in files]
        credentials = grpc.ssl_channel_credentials(*contents)
        return grpc.secure_channel(endpoint.address, credentials, options, compression)

    def send(self, body: bytes) -> Answer:
        endpoint = self._endpoint
        try:
            self._channel = self._channel or self._open_channel()
        except OSError:
            return _UNREADABLE_TLS_FILE
        (service,) = otlp_proto.REQUESTS[self._signal].DESCRIPTOR.file.services_by_name.values()
        try:
            call = self._channel.unary_unary(f"/{service.full_name}/Export")
            response = call(body, timeout=endpoint.timeout, metadata=endpoint.headers)
        except self._grpc.RpcError as error:
            code, detail = error.code().name, _printable(error.details() or "", endpoint)
            delay, advice = _retry_delay(error.trailing_metadata()), _mismatch(str(error), endpoint)
        else:
            return _accepted(self._signal, response, endpoint)
        cause = f"gRPC {code}"
        if _TOO_LARGE.search(detail) and delay is None:
            return Answer(Verdict.TOO_LARGE, cause, detail)
        if code in _RETRY_CODES or (code == "RESOURCE_EXHAUSTED" and delay is not None):
            self._channel.close()
            self._channel = None
            return Answer(Verdict.RETRY, cause, advice or detail, retry_after=delay or 0.0)
        unsupported = code == "UNIMPLEMENTED"
        return Answer(Verdict.UNSUPPORTED if unsupported else Verdict.REFUSED, cause, detail)
