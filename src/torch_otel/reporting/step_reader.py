"""Fills a process's table of steps, from spans and from the lists in a run folder."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping

from torch_otel_exporters.records import Attributes

from .. import schema
from . import caches
from .run import NO_TIMES, Process, Row, StepKey, StepTime, Times

_TIME_KEYS = [schema.TIME_IN[name] for name in Times._fields]
_shared_key = caches.remember(1 << 16)(StepKey)  # every rank has the same ones


def add_span(process: Process, row: Row) -> None:
    get = row.attributes.get
    key = _shared_key(process.attempt, get(schema.STEP_EPOCH, 0), get(schema.STEP_NUMBER, -1))
    times = Times._make([float(get(name) or 0.0) for name in _TIME_KEYS])
    gap = get(schema.STEP_OWN_BEFORE, 0.0)
    reason, typical = sys.intern(get(schema.STEP_SLOW_REASON, "")), get(schema.STEP_TYPICAL, 0.0)
    start = row.start + round(get(schema.DEVICE_LAG, 0.0) * 1e9)
    fields = (
        start,
        get(schema.DEVICE_DURATION, row.seconds),
        times,
        gap,
        NO_TIMES,
        reason,
        typical,
    )
    more = get(schema.DEVICE_QUEUED, 0.0), get(schema.STEP_TOKENS, 0), get(schema.STEP_THREAD, 0)
    route = sys.intern(get(schema.STEP_ROUTE, ""))
    step = StepTime(*fields, sys.intern(row.trace_id), *more, route=route, span_id=row.id)
    listed = process.steps.get(key)
    is_listed = listed and not listed.is_only_a_span
    process.steps[key] = (
        _joined(step, listed) if listed and is_listed else step._replace(is_only_a_span=True)
    )
    process.missing.update(get(schema.STEP_MISSING, ()))


def _joined(spanned: StepTime, listed: StepTime) -> StepTime:
    return spanned._replace(
        gap=listed.gap,
        before=listed.before,
        thread=listed.thread,
        skipped=listed.skipped,
        skipped_seconds=listed.skipped_seconds,
        on_device=listed.on_device,
        is_only_a_span=False,
    )


def _seconds(lists: Attributes, key: str) -> Iterable[float]:
    return (
        [value / 1e6 if value else 0.0 for value in lists[key]]
        if key in lists
        else itertools.repeat(0.0)
    )


def _times(lists: Attributes, keys: Mapping[str, str]) -> Iterator[Times]:
    if not lists.keys() & keys.values():
        return itertools.repeat(NO_TIMES)
    columns = (_seconds(lists, keys.get(name, "")) for name in Times._fields)
    return map(Times._make, zip(*columns, strict=False))


def add_list(process: Process, lists: Attributes) -> None:
    attempt, epoch = process.attempt, lists.get(schema.STEPS_EPOCH, 0)
    origin, offsets = lists.get(schema.STEPS_START, 0), _seconds(lists, schema.STEPS_OFFSETS)
    on_device = schema.STEPS_ON_DEVICE.values()
    steps = map(
        StepTime,
        (origin + round(offset * 1e9) for offset in offsets),
        _seconds(lists, schema.STEPS_DURATIONS),
        _times(lists, schema.STEPS_IN),
        _seconds(lists, schema.STEPS_GAPS),
        _times(lists, schema.STEPS_BEFORE),
        map(sys.intern, lists.get(schema.STEPS_REASONS, itertools.repeat(""))),
        itertools.repeat(0.0),
        itertools.repeat(""),
        _seconds(lists, schema.STEPS_QUEUED),
        lists.get(schema.STEPS_TOKENS, itertools.repeat(0)),
        lists.get(schema.STEPS_THREADS, itertools.repeat(schema.MAIN_THREAD)),
        lists.get(schema.STEPS_SKIPPED, itertools.repeat(0)),
        _seconds(lists, schema.STEPS_SKIPPED_TIME),
        zip(*(_seconds(lists, key) for key in on_device), strict=False)
        if lists.keys() & on_device
        else itertools.repeat(()),
        map(sys.intern, lists.get(schema.STEPS_ROUTES, itertools.repeat(""))),
    )
    for number, step in zip(lists[schema.STEPS_NUMBERS], steps, strict=False):
        key = _shared_key(attempt, epoch, number)
        spanned = process.steps.get(key)
        process.steps[key] = _joined(spanned, step) if spanned else step
    process.has_step_lists = True
    process.trains |= bool(lists.get(schema.STEPS_TRAIN))
    process.missing.update(lists.get(schema.STEP_MISSING, ()))
