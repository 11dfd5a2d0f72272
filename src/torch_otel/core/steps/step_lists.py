"""How a run folder holds every step; reporting/step_reader.py reads it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from torch_otel_exporters.records import Attributes, LogRecord

from ... import schema
from ..._torch.recorder import StepTimes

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
    queued: int  # see `DeviceStep`


def step_lists(entries: list[Entry], missing: list[str]) -> list[LogRecord]:
    """Steps as a few log records of lists, which take a twentieth of the room of spans."""
    records = []
    for epoch, group in itertools.groupby(entries, lambda entry: entry.epoch):
        while part := list(itertools.islice(group, _STEPS_PER_RECORD)):
            start = part[0].start
            lists: Attributes = {
                schema.STEPS_OFFSETS: [(entry.start - start) // 1000 for entry in part],
                schema.STEPS_DURATIONS: [entry.duration // 1000 for entry in part],
                schema.STEPS_GAPS: [entry.gap // 1000 for entry in part],
                schema.STEPS_QUEUED: [entry.queued // 1000 for entry in part],
                schema.STEPS_REASONS: [entry.slow_reason for entry in part],
                schema.STEP_MISSING: missing,
            }
            for name in {name for entry in part for name in entry.times} & schema.STEPS_IN.keys():
                lists[schema.STEPS_IN[name]] = [e.times.get(name, 0) // 1000 for e in part]
            for name in {name for entry in part for name in entry.times_before}:
                lists[schema.STEPS_BEFORE[name]] = [
                    e.times_before.get(name, 0) // 1000 for e in part
                ]
            attributes = {key: values for key, values in lists.items() if any(values)}
            attributes[schema.STEPS_NUMBERS] = [entry.number for entry in part]
            attributes |= {schema.STEPS_EPOCH: epoch, schema.STEPS_START: start}
            records.append(LogRecord(start, "step times", attributes, is_warning=False))
    return records
