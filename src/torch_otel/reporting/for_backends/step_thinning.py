"""Cuts a process's lists of steps down to what its summaries have room for."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from torch_otel_exporters.records import Attributes

from ... import schema
from ...core.steps.sampling import Allowance, is_chosen
from ...core.steps.step_lists import LISTED_EVERY

_Step = dict[str, Any]  # one item of each list, with its start in Unix microseconds
_OF_ALL_STEPS = (schema.STEPS_TRAIN, schema.STEP_MISSING)
_PAUSES = [schema.STEPS_IN[name] for name in ("compile", "checkpoint", "profiler")]
_TEXTS = (schema.STEPS_REASONS, schema.STEPS_ROUTES)
_ALL_KEPT_FOR = 25  # seconds; as many first steps as that time has room for are all kept


def _steps_in(lists: Attributes) -> Iterator[_Step]:
    keys = [k for k, value in lists.items() if isinstance(value, list) and k not in _OF_ALL_STEPS]
    for values in zip(*map(lists.get, keys), strict=True):
        step = dict(zip(keys, values, strict=True))
        start = lists[schema.STEPS_START] // 1000 + step.get(schema.STEPS_OFFSETS, 0)
        yield step | {schema.STEPS_OFFSETS: start, schema.STEPS_EPOCH: lists[schema.STEPS_EPOCH]}


def _lists_of(steps: list[_Step], epoch: int) -> Attributes:
    keys = sorted({key for step in steps for key in step} - {schema.STEPS_EPOCH})
    lists = {key: [step.get(key, "" if key in _TEXTS else 0) for step in steps] for key in keys}
    origin = steps[0][schema.STEPS_OFFSETS]
    return {key: values for key, values in lists.items() if any(values)} | {
        schema.STEPS_NUMBERS: lists[schema.STEPS_NUMBERS],
        schema.STEPS_OFFSETS: [start - origin for start in lists[schema.STEPS_OFFSETS]],
        schema.STEPS_START: origin * 1000,
        schema.STEPS_EPOCH: epoch,
    }


def _count(step: _Step) -> int:
    return int(1 + step.get(schema.STEPS_SKIPPED, 0))


class StepThinning:
    """Keeps the steps of note, and ordinary ones that all ranks choose alike.

    A step that is left out is added to the `skipped` figures of the next one, as in a run folder.
    """

    def __init__(self) -> None:
        self.has_slow_step = False  # since this was last reset
        self._steps: list[_Step] = []
        self._common: Attributes = {}
        self._seen, self._interval, self._of_note = 0, 0.0, Allowance(0, 0)

    def add(self, lists: Attributes) -> None:
        self._steps += _steps_in(lists)
        self._common = {key: lists[key] for key in _OF_ALL_STEPS if key in lists}
        self.has_slow_step |= bool(set(lists.get(schema.STEPS_REASONS, ())) - {"", "collective"})

    def take(self, interval: float) -> tuple[list[Attributes], int]:
        """About one ordinary step and one of note in each `interval` seconds, and the last step.

        The number is that of the slow steps for which there was no room.
        """
        steps, self._steps = self._steps, []
        if not steps:
            return [], 0
        if interval != self._interval:
            self._interval, self._of_note = (
                interval,
                Allowance(1 / interval, max(200, 10 / interval)),
            )
        starts = [step[schema.STEPS_OFFSETS] for step in steps]
        period = (max(starts) - min(starts)) / max(1, sum(map(_count, steps[1:]))) or 1.0
        stride = 1 << int(interval * 1e6 / period).bit_length()
        usual_gap = statistics.median_low(map(self._time_before, steps))
        long_gap = usual_gap + max(LISTED_EVERY / 1000, period / 2)
        kept, left_out, skipped, skipped_time = [], 0, 0, 0
        for step in steps:
            self._seen += 1
            number, epoch = step[schema.STEPS_NUMBERS], step[schema.STEPS_EPOCH]
            is_kept = self._seen <= _ALL_KEPT_FOR / interval or is_chosen(number, epoch, stride)
            is_kept = is_kept or step is steps[-1] or any(map(step.get, _PAUSES))
            reason = step.get(schema.STEPS_REASONS)
            is_kept |= bool(reason) and step[schema.STEPS_DURATIONS] >= schema.LEAST_HANG * 1e6
            if not is_kept and (reason or self._time_before(step) > long_gap):
                is_kept = self._admit(step)
                left_out += not is_kept and reason != "collective"
            skipped += step.get(schema.STEPS_SKIPPED, 0)
            skipped_time += step.get(schema.STEPS_SKIPPED_TIME, 0)
            if is_kept:
                between = {schema.STEPS_SKIPPED: skipped, schema.STEPS_SKIPPED_TIME: skipped_time}
                kept.append(step | between)
                skipped = skipped_time = 0
            else:
                skipped, skipped_time = (
                    skipped + 1,
                    skipped_time + step.get(schema.STEPS_DURATIONS, 0),
                )
        by_epoch = itertools.groupby(kept, lambda step: step[schema.STEPS_EPOCH])
        return [_lists_of(list(part), epoch) | self._common for epoch, part in by_epoch], left_out

    def _time_before(self, step: _Step) -> int:
        """Between a server's requests, only measured time is not idle."""
        keys = (
            [schema.STEPS_GAPS]
            if schema.STEPS_TRAIN in self._common
            else schema.STEPS_BEFORE.values()
        )
        return sum(step.get(key, 0) for key in keys)

    def _admit(self, step: _Step) -> bool:
        """A rank that only waited leaves half of the room for steps that it made slow itself."""
        reserve = 100 if step.get(schema.STEPS_REASONS) == "collective" else 0
        if has_room := self._of_note.has_some(step[schema.STEPS_OFFSETS] * 1000, reserve):
            self._of_note.spend(1)
        return has_room
