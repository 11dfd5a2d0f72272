"""How a run folder holds every step; reporting/step_reader.py reads it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from torch_otel_exporters.records import Attributes, LogRecord

from ... import schema
from ..._torch.recorder import DeviceStep, StepTimes
from .sampling import is_chosen

T = TypeVar("T")
LISTED_EVERY = 20_000_000  # nanoseconds; of shorter steps, only some are listed
_ALL_LISTED = 2000  # the first steps, however short
_STEPS_PER_RECORD = 128


class Entry(NamedTuple):
    """One step that has ended."""

    epoch: int
    number: int
    start: int
    duration: int
    gap: int  # since the step before it ended
    times: Mapping[str, int]
    times_before: Mapping[str, int]
    slow_reason: str
    measured: StepTimes
    on_device: DeviceStep | None
    tokens: int
    thread: int
    route: str


class _Listed(NamedTuple):
    entry: Entry
    skipped: int  # the steps between the last listed one and this
    skipped_time: int


def take_all(items: list[T]) -> list[T]:
    """Other threads may go on appending."""
    taken = items[:]
    del items[: len(taken)]
    return taken


def thread_label(thread: int) -> int:
    return schema.MAIN_THREAD if thread == threading.main_thread().ident else thread


class StepLists:
    """Lists each step of note and a sample of the others, with the sum of those in between."""

    def __init__(self) -> None:
        self.is_training = False
        self._listed: list[_Listed] = []
        self._count = self._skipped = self._skipped_time = 0
        self._stride = 1

    def is_due(self, number: int, epoch: int) -> bool:
        """As with spans, a power of two and a hash make ranks agree on which to list."""
        return self._count < _ALL_LISTED or is_chosen(number, epoch, self._stride)

    def add(self, entry: Entry) -> None:
        self._listed.append(tuple.__new__(_Listed, (entry, self._skipped, self._skipped_time)))
        self._count, self._skipped, self._skipped_time = self._count + 1, 0, 0
        if self._count == _ALL_LISTED:
            self._follow(entry.duration)

    def skip(self, duration: int) -> None:
        self._skipped += 1
        self._skipped_time += duration

    def _follow(self, typical: int) -> None:
        self._stride = 1 << (LISTED_EVERY // max(typical, 1)).bit_length()

    def take(self, missing: list[str], typical: int) -> list[LogRecord]:
        """A few log records of lists, which take a twentieth of the room of spans."""
        self._follow(typical)
        records = []
        for epoch, group in itertools.groupby(take_all(self._listed), lambda row: row.entry.epoch):
            while part := list(itertools.islice(group, _STEPS_PER_RECORD)):
                facts = {schema.STEPS_TRAIN: self.is_training, schema.STEP_MISSING: missing}
                lists = {key: value for key, value in facts.items() if value} | _columns(part)
                lists[schema.STEPS_EPOCH] = epoch
                records.append(
                    LogRecord(part[0].entry.start, "step times", lists, is_warning=False)
                )
        return records


def _columns(part: list[_Listed]) -> Attributes:
    entries, skipped, skipped_times = zip(*part, strict=True)
    _, numbers, starts, durations, gaps, times, before, *others = zip(*entries, strict=True)
    reasons, _, timed, tokens, threads, routes = others
    nanoseconds = {
        schema.STEPS_OFFSETS: [start - starts[0] for start in starts],
        schema.STEPS_DURATIONS: durations,
        schema.STEPS_GAPS: gaps,
        schema.STEPS_SKIPPED_TIME: skipped_times,
    }
    for name, key in {"queued": schema.STEPS_QUEUED, **schema.STEPS_ON_DEVICE}.items():
        nanoseconds[key] = [getattr(each, name, 0) for each in timed] if any(timed) else ()
    for keys, column in ((schema.STEPS_IN, times), (schema.STEPS_BEFORE, before)):
        for name in keys.keys() & set().union(*column):
            nanoseconds[keys[name]] = [each.get(name, 0) for each in column]
    lists: Attributes = {key: [t // 1000 for t in ns] for key, ns in nanoseconds.items() if any(ns)}
    as_they_are = {
        schema.STEPS_REASONS: reasons,
        schema.STEPS_ROUTES: routes,
        schema.STEPS_SKIPPED: skipped,
        schema.STEPS_TOKENS: tokens,
    }
    lists |= {key: list(values) for key, values in as_they_are.items() if any(values)}
    if any(map(thread_label, set(threads))):
        lists[schema.STEPS_THREADS] = list(map(thread_label, threads))
    return lists | {schema.STEPS_NUMBERS: list(numbers), schema.STEPS_START: starts[0]}
