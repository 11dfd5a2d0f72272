"""A server's steps by route: how long each route usually takes, and a count of all durations."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_otel_exporters.records import Attributes, LogRecord
from torch_otel_exporters.values import clean_text

from ... import schema
from ..tracing import clock
from ..tracing.context import REQUEST_KEY
from .sampling import RECENT
from .step import Step

_MOST_ROUTES, _LONGEST_NAME, _LEAST_HISTORY = 100, 120, 3
_LOG_RATIO = math.log(schema.ROUTE_BUCKET_RATIO)


def counts_as_attributes(counts: Mapping[tuple[str, int], int]) -> Attributes:
    keys = sorted(counts)
    return {
        schema.ROUTES: [route for route, _ in keys],
        schema.ROUTE_BUCKETS: [bucket for _, bucket in keys],
        schema.ROUTE_COUNTS: [counts[key] for key in keys],
    }


@dataclass
class Request:
    """What a context holds under `REQUEST_KEY`. A thread may keep it after the request has ended."""

    span: Any  # the server span, whose name may change until it ends
    end_time: float = math.inf


class Routes:
    def __init__(self) -> None:
        self._recent: dict[str, collections.deque[int]] = {}
        self._counts = collections.Counter[tuple[str, int]]()

    def name_of(self, step: Step) -> str:
        """Empty if the step is in no request."""
        request: Any = step.outer_context.get(REQUEST_KEY) if step.outer_context else None
        is_in_it = isinstance(request, Request) and step.start_time <= request.end_time
        name = step.attributes.get("http.route") or (request.span.name if is_in_it else "")
        name = name and clean_text(str(name), _LONGEST_NAME)
        has_room = not name or name in self._recent or len(self._recent) < _MOST_ROUTES
        return name if has_room else "other"

    def typical(self, route: str) -> int:
        """Nanoseconds, or 0 if too few of its steps have ended."""
        ordered = sorted(self._recent.get(route, ()))
        return ordered[(len(ordered) - 1) // 2] if len(ordered) >= _LEAST_HISTORY else 0

    def spread(self, route: str) -> float:
        """Requests differ in size. The more a route's times vary, the longer one must be to be slow."""
        ordered = sorted(self._recent.get(route, ()))
        typical = self.typical(route)
        return max(1.0, ordered[len(ordered) * 9 // 10] / typical) ** 2 if typical else 1.0

    def longest(self, route: str) -> int:
        """Of its latest steps. Until one has ended, or while its name is not known, of any route's."""
        known = [self._recent[route]] if route in self._recent else list(self._recent.values())
        return max((max(list(recent), default=0) for recent in known), default=0)

    def note(self, route: str, duration: int, compiling: int) -> None:
        if route not in self._recent:
            self._recent[route] = collections.deque(maxlen=RECENT)
        self._recent[route].append(duration - compiling)
        self._counts[route, round(math.log(max(duration, 1)) / _LOG_RATIO)] += 1

    def take(self) -> list[LogRecord]:
        counts, self._counts = self._counts, collections.Counter()
        facts = counts and counts_as_attributes(counts)
        return [LogRecord(clock.now(), "routes", facts, is_warning=False)] if facts else []
