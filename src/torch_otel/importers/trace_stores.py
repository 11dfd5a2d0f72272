"""Searches and fetches traces through Jaeger's and Tempo's query APIs."""

import functools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import requests
from requests.adapters import HTTPAdapter, Retry

from torch_otel_exporters.settings import Endpoint

from .archives import BadInput

T = TypeVar("T")
AT_ONCE = 8  # requests
_TIMEOUT = 120
_NOT_THERE = (404, 405, 415, 501)  # the last three are what an OTLP port may answer
# Elasticsearch and Cassandra, behind Jaeger, give no more than 10,000 spans for a search.
_SEARCH_LIMIT, _LEAST_LIMIT = 2000, 20
_LONGEST_SEARCH, _SHORTEST_SEARCH = (
    167 * 3600,
    3600,
)  # seconds; Tempo refuses one of more than 168 hours
# What a search found: each trace's id, and the trace itself if the store sends that along.
Found = dict[str, bytes | None]


class _Refused(BadInput):
    """The store has found fault with a query, and the message has its reason."""


class _Api:
    """No message has more of the URL than its host and port, since it may hold credentials."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.address = Endpoint(url).address
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._secrets = [part for value in headers.values() for part in value.split()[-1:]]
        self._session = requests.Session()
        self._session.headers.update({"Accept": "application/json", **headers})
        retries = Retry(
            3, status_forcelist=(429, 502, 503, 504), backoff_factor=0.5, raise_on_status=False
        )
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=AT_ONCE, max_retries=retries))

    def get(self, path: str, **query: Any) -> bytes | None:
        """None if there is no such thing."""
        try:
            # A redirect could take the headers to another host.
            reply = self._session.get(
                self._url + path, params=query, timeout=_TIMEOUT, allow_redirects=False
            )
        except requests.RequestException as error:
            raise BadInput(f"it cannot be reached ({type(error).__name__})") from None
        status = reply.status_code
        if status in (401, 403) or reply.is_redirect:
            wish = "redirects, as to a login page" if reply.is_redirect else "refuses us"
            raise BadInput(
                f"it {wish} (HTTP {status}); check the URL, or give --header 'Authorization: ...'"
            )
        if status >= 400 and status not in _NOT_THERE:
            reason = functools.reduce(
                lambda text, secret: text.replace(secret, "***"), self._secrets, reply.text
            )
            raise _Refused(f"it answered {path} with HTTP {status}: {reason.strip()[:200]}")
        return None if status in _NOT_THERE else reply.content

    def decoded(self, kind: type[T], path: str, **query: Any) -> T:
        try:
            return msgspec.json.decode(self.get(path, **query) or b"", type=kind)
        except msgspec.DecodeError:
            raise BadInput(
                "it is neither Jaeger's query API (port 16686 by default) nor Tempo's (3200)"
            ) from None


class Store:
    """Neither API has pages. A search that fills its limit is repeated for each half of its time."""

    def __init__(self, api: _Api) -> None:
        self.address, self._api = api.address, api
        self._limit, self._longest = _SEARCH_LIMIT, _LONGEST_SEARCH
        self.problems: set[str] = set()  # the reasons why what was read may be only a part

    def search(self, name: str, tags: Mapping[str, str], start: int, end: int) -> Found:
        """Traces with a span of this name and these attributes, between two Unix seconds."""
        found: Found = {}
        while start < end:
            until = min(start + self._longest, end)
            try:
                found |= self._search_whole(name, tags, start, until)
                start = until
            except _Refused as refusal:
                if not self._ask_for_less(str(refusal)):
                    raise
        return found

    def _ask_for_less(self, refusal: str) -> bool:
        """A Tempo may be set to allow fewer results, or a shorter time, than it does by default."""
        if "max limit" in refusal and self._limit > _LEAST_LIMIT:
            self._limit = max(_LEAST_LIMIT, self._limit // 4)
        elif "range specified" in refusal and self._longest > _SHORTEST_SEARCH:
            self._longest //= 2
        else:
            return False
        return True

    def _search_whole(self, name: str, tags: Mapping[str, str], start: int, end: int) -> Found:
        found, is_full = self._search_once(name, tags, start, end)
        if is_full and end - start > 1:
            for half in ((start, (start + end) // 2), ((start + end) // 2, end)):
                found |= self._search_whole(name, tags, *half)
        elif is_full:
            self.problems.add(
                f"more than {self._limit:,} traces began in one second, and some were left out"
            )
        return found

    def _search_once(
        self, name: str, tags: Mapping[str, str], start: int, end: int
    ) -> tuple[Found, bool]:
        raise NotImplementedError

    def trace(self, trace_id: str) -> bytes | None:
        raise NotImplementedError

    def traces(self, found: Found) -> Iterator[bytes | None]:
        """A few are fetched ahead, so that a large run is never in memory as text."""
        ids = list(found)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for first in range(0, len(ids), 4 * AT_ONCE):
                yield from pool.map(
                    lambda key: found[key] or self.trace(key), ids[first : first + 4 * AT_ONCE]
                )


class _JaegerServices(msgspec.Struct):
    data: list[str] | None


class _JaegerSearch(msgspec.Struct):
    data: list[msgspec.Raw] | None = None
    errors: list[Any] | None = None


class _TraceId(msgspec.Struct):
    text: str = msgspec.field(name="traceID")

    @property
    def whole(self) -> str:
        """Both stores leave out leading zeros."""
        return self.text.zfill(32)


class Jaeger(Store):
    """The API behind its page. A search needs a service, so each is asked."""

    def __init__(self, api: _Api) -> None:
        super().__init__(api)
        self._services = api.decoded(_JaegerServices, "/api/services").data or []

    def _search_once(
        self, name: str, tags: Mapping[str, str], start: int, end: int
    ) -> tuple[Found, bool]:
        query = {"operation": name, "tags": json.dumps(tags), "limit": self._limit}
        query |= {"start": start * 10**6, "end": end * 10**6}

        def of_service(service: str) -> list[msgspec.Raw]:
            reply = self._api.decoded(_JaegerSearch, "/api/traces", service=service, **query)
            if reply.errors:
                self.problems.add("Jaeger could not finish a search")
            return reply.data or []

        with ThreadPoolExecutor(AT_ONCE) as pool:
            lists = list(pool.map(of_service, self._services))
        found: Found = {
            msgspec.json.decode(trace, type=_TraceId).whole: b'{"data":[%b]}' % bytes(trace)
            for traces in lists
            for trace in traces
        }
        return found, any(len(traces) >= self._limit for traces in lists)

    def trace(self, trace_id: str) -> bytes | None:
        return self._api.get(f"/api/traces/{trace_id}")


class _TempoJobs(msgspec.Struct, rename="camel"):
    completed_jobs: int = 0
    total_jobs: int = 0


class _TempoSearch(msgspec.Struct):
    traces: list[_TraceId] = []
    metrics: _TempoJobs = msgspec.field(default_factory=_TempoJobs)


class _TempoTrace(msgspec.Struct):
    status: str | int = 0


class Tempo(Store):
    def _search_once(
        self, name: str, tags: Mapping[str, str], start: int, end: int
    ) -> tuple[Found, bool]:
        wanted = {"name": name, **{f"span.{key}": value for key, value in tags.items()}}
        terms = " && ".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in wanted.items()
        )
        query = {"q": f"{{ {terms} }}", "start": start, "end": end, "limit": self._limit}
        reply = self._api.decoded(_TempoSearch, "/api/search", **query)
        is_full = len(reply.traces) >= self._limit
        if reply.metrics.completed_jobs < reply.metrics.total_jobs and not is_full:
            self.problems.add("Tempo did not finish a search")
        return dict.fromkeys(trace.whole for trace in reply.traces), is_full

    def trace(self, trace_id: str) -> bytes | None:
        """Only the second API, from Tempo 2.6, says when a trace is too large to be given whole."""
        if (body := self._api.get(f"/api/v2/traces/{trace_id}")) is None:
            return self._api.get(f"/api/traces/{trace_id}")
        if b'"PARTIAL"' in body and msgspec.json.decode(body, type=_TempoTrace).status == "PARTIAL":
            self.problems.add(
                "Tempo gave only a part of a trace, as it is over `max_bytes_per_trace`"
            )
        return body


def connect(url: str, headers: Mapping[str, str]) -> Store:
    """Each store has a path that the other lacks. Jaeger answers an unknown one with its page."""
    api = _Api(url, headers)
    if (api.get("/api/services") or b"").lstrip().startswith(b"{"):
        return Jaeger(api)
    return Tempo(api)
