"""Collects measurements in plain dictionaries, for the courier and for an app's meter provider."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from torch_otel_exporters.records import (
    SCOPE,
    Attributes,
    Instrument,
    Labels,
    Points,
    PointValue,
    add_point,
)

from ... import schema

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram, MeterProvider, Observation

_MAX_FUNCTIONS = 200
# A meter keeps the first callback that it is given for a name, also across uninstrument().
_totals_by_provider: dict[int, tuple[Any, Points, Attributes]] = {}
_PROMOTED = (schema.RUN_ID, schema.RANK, schema.STAGE, schema.HOST)
# Beyond the detail ranks these labels keep only the values that alerts look for.
_KEPT_VALUES = {
    schema.FUNCTION: (),
    schema.KIND: ("forward",),
    schema.OUTCOME: (),
    schema.CAUSE: ("none",),
    schema.CACHE_NAME: (),
    schema.WHERE: (),
}


def _coarse(
    instrument: Instrument, labels: Labels, value: PointValue
) -> tuple[Instrument, Labels, PointValue]:
    """The same totals in fewer series."""
    labels = tuple(
        (key, label if label in _KEPT_VALUES.get(key, (label,)) else "other")
        for key, label in labels
    )
    if instrument.bounds == schema.CALL_BOUNDS:
        return instrument._replace(bounds=()), labels, (value[0], value[1], [sum(value[2])])
    return instrument, labels, value


class Meters:
    """Sums measurements until the background thread takes them, about once a second."""

    def __init__(self, provider: MeterProvider | None) -> None:
        self._new: Points = {}
        self._meter = provider and provider.get_meter(SCOPE, schema.VERSION)
        self._totals: Points | None
        self._rank_labels: Attributes
        self._totals, self._rank_labels = (None, {}) if provider is None else _observe(provider)
        self._histograms: dict[Instrument, Histogram] = {}
        self._functions: set[str] = set()
        self._lock = threading.RLock()
        self.has_detail = True  # whether this is one of the detail ranks

    def describe_rank(self, resource: Attributes) -> None:
        """An app's provider has a resource of its own, so there these are labels.

        Workers that are no ranks are told apart by their pids, or their totals would be mixed.
        """
        self._rank_labels.pop(schema.PID, None)
        if schema.RANK not in resource:
            self._rank_labels[schema.PID] = resource[schema.PID]
        self._rank_labels.update({key: resource[key] for key in _PROMOTED if key in resource})

    def function_label(self, name: str) -> str:
        if len(self._functions) < _MAX_FUNCTIONS:
            self._functions.add(name)
        return name if name in self._functions else "other"

    def add(self, instrument: Instrument, value: PointValue, *labels: Any) -> None:
        """Labels are given in the order in which the schema declares them."""
        named = tuple(zip(schema.METRICS[instrument], labels, strict=True))
        if not self.has_detail:
            instrument, named, value = _coarse(instrument, named, value)
        with self._lock:
            add_point(self._new, instrument, named, value)

    def record(self, instrument: Instrument, values: list[float]) -> None:
        """Single values of a histogram without labels. An app's provider gets a real histogram."""
        values.sort()
        edges = [0, *(bisect.bisect_right(values, b) for b in instrument.bounds), len(values)]
        buckets = [upper - lower for lower, upper in itertools.pairwise(edges)]
        self.add(instrument, (sum(values), values[0], buckets))
        if self._meter and instrument not in self._histograms:
            self._histograms[instrument] = self._meter.create_histogram(
                instrument.name,
                instrument.unit,
                instrument.description,
                explicit_bucket_boundaries_advisory=instrument.bounds,
            )
        for value in values if self._meter else ():
            self._histograms[instrument].record(value, dict(self._rank_labels), Context())

    def take(self) -> Points:
        """What was measured since the last call."""
        with self._lock:
            new, self._new = self._new, {}
            for (instrument, labels), value in new.items() if self._totals is not None else ():
                add_point(self._totals, instrument, labels, value)  # type: ignore[arg-type]
        return new

    def after_fork(self) -> None:
        """The parent goes on reporting what it has counted, so the child starts from zero."""
        self._lock, self._new = threading.RLock(), {}
        if self._totals:
            self._totals.clear()
        if schema.PID in self._rank_labels:
            self._rank_labels[schema.PID] = os.getpid()


def _observe(provider: MeterProvider) -> tuple[Points, Attributes]:
    """The totals that the provider reads, and the labels that it adds to each."""
    if id(provider) in _totals_by_provider:
        return _totals_by_provider[id(provider)][1:]
    totals: Points = {}
    common: Attributes = {}
    _totals_by_provider[id(provider)] = (provider, totals, common)
    meter = provider.get_meter(SCOPE, schema.VERSION)
    for instrument in schema.METRICS:
        # The API cannot take a histogram that is already in buckets, as those of calls are.
        # So each also goes out as the three counters that Prometheus would store.
        parts = ("sum", "count", "bucket") if instrument.kind == "histogram" else ("",)
        gauge = instrument.kind == "gauge"
        create: Any = meter.create_observable_gauge if gauge else meter.create_observable_counter
        for part in parts:
            create(
                f"{instrument.name}.{part}" if part else instrument.name,
                [functools.partial(_observations, totals, common, instrument, part)],
                instrument.unit if part in ("", "sum") else "1",
                instrument.description,
            )
    return totals, common


def _observations(
    totals: Points, common: Attributes, wanted: Instrument, part: str, _: Any
) -> Iterator[Observation]:
    from opentelemetry.metrics import Observation

    for (instrument, labels), value in list(totals.items()):
        if instrument.name == wanted.name:
            for extra, number in _parts(instrument, part, value):
                yield Observation(number, common | dict(labels + extra))


def _parts(instrument: Instrument, part: str, value: PointValue) -> list[tuple[Labels, float]]:
    if part == "bucket":
        bounds = [*map(str, instrument.bounds), "+Inf"]
        counts = itertools.accumulate(value[2])
        return [((("le", bound),), count) for bound, count in zip(bounds, counts, strict=True)]
    return [((), value if not part else value[0] if part == "sum" else sum(value[2]))]
