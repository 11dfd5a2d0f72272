"""Collects what a report needs of one process, and makes its summaries."""

import collections
from collections.abc import Iterable

from torch_otel_exporters.records import Attributes, LogRecord, Points, SpanRecord

from ... import schema
from ...adapters.calls.ranges import is_waiting_collective
from ...core.steps.routes import counts_as_attributes
from ...watchdog.memory import Reading
from .. import summary_format
from ..process_reader import IN_THE_COURIERS_TIME, KEPT
from ..run import Note, Row, RowEvent, Total
from ..step_series import MOST_LOOKED_INTO
from ..summary_format import StoredTotal, Summary
from .step_thinning import StepThinning

# Seconds between two ordinary steps that are kept. The larger a job, the fewer each rank keeps,
# so that a report on an hour of it has about a million.
_LEAST_INTERVAL, _INTERVAL_FOR_A_RANK = 0.05, 0.004
_SAMPLES_EVERY = 8  # such intervals, unless a step was slow
_LEAST_WAIT_NS, _MOST_WAITS, _MOST_READINGS = 10**7, 16, 20
_UNREAD_EVENTS = (schema.GUARD_FAILURES, schema.DYNAMIC, schema.EXCEPTION)
_UNREAD_OF_STEPS = (schema.STEP_SLOW, schema.STEP_DETAIL, *schema.ON_SPANS)


def _hex(number: int, digits: int) -> str:
    return f"{number:0{digits}x}" if number else ""


def _row(span: SpanRecord, attributes: Attributes) -> Row:
    events = [RowEvent(e.name, e.attributes) for e in span.events if e.name not in _UNREAD_EVENTS]
    ids, times = (_hex(span.span_id, 16), _hex(span.parent_id, 16)), (span.start, span.end)
    return Row(span.name, *ids, *times, attributes, events, span.error, _hex(span.trace_id, 32))


def _joined_memory(notes: list[Note]) -> list[Note]:
    """One record with a few readings. A kill keeps its own record, since its time matters."""
    kills = [note for note in notes[:-1] if note.attributes.get(schema.MEMORY_KILLS)]
    numbers = [n for note in notes for n in note.attributes[schema.MEMORY_READINGS]]
    readings = list(zip(*[iter(numbers)] * len(Reading._fields), strict=True))
    chosen = readings[:: -(len(readings) // _MOST_READINGS + 1)][::-1]
    rooms = [note.attributes for note in notes if schema.MEMORY_LEFT in note.attributes][-3:]
    facts = min(rooms, key=lambda room: room[schema.MEMORY_LEFT], default={}) | {
        schema.MEMORY_READINGS: [n for reading in chosen for n in reading],
        schema.MEMORY_KILLS: notes[-1].attributes.get(schema.MEMORY_KILLS, 0),
    }
    emptied = (Note(k.time, k.attributes | {schema.MEMORY_READINGS: []}) for k in kills)
    return [*emptied, Note(notes[-1].time, facts)]


class Summarizer:
    """It is given all that a run folder would get."""

    def __init__(self, resource: Attributes) -> None:
        self.resource = resource
        self.has_done_something = False  # a process that only imported torch sends nothing
        self.has_stepped = False
        self._steps = StepThinning()
        self._last_seen = self._totals_since = self._sampled_at = 0
        self._points: Points = {}
        self._sent_totals = b""
        self._clear()

    def _clear(self) -> None:
        self._rows: list[Row] = []
        self._waits: list[Row] = []
        self._slow_steps: list[tuple[int, int]] = []
        self._profiled: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
        self._notes: list[Note] = []
        self._open_work: list[Note] = []
        self._memory: list[Note] = []
        self._routes = collections.Counter[tuple[str, int]]()
        self._samples: dict[int, list[str]] = collections.defaultdict(list)
        self._has_ordinary_step = False

    @property
    def _interval(self) -> float:
        is_of_many = (self.resource.get(schema.RANK) or 0) >= MOST_LOOKED_INTO
        ranks: int = self.resource.get(schema.WORLD_SIZE, 0) if is_of_many else 0
        return max(_LEAST_INTERVAL, _INTERVAL_FOR_A_RANK * ranks)

    def add_spans(self, spans: Iterable[SpanRecord]) -> None:
        for span in spans:
            self._last_seen = max(self._last_seen, span.end)
            kind, facts = span.name.partition(" ")[0], span.attributes
            if category := facts.get(schema.CATEGORY):
                self._add_profiled(span, category)
            elif kind == schema.STEP:
                self._add_step(span)
            elif kind in KEPT or facts.get(schema.INTERRUPTED):
                self._rows.append(_row(span, facts if kind in KEPT else _ours(facts)))
                self.has_done_something = True
            elif span.end - span.start >= _LEAST_WAIT_NS and is_waiting_collective(kind):
                self._waits.append(Row(kind, "", "", span.start, span.end, {}, [], None))

    def _add_step(self, span: SpanRecord) -> None:
        """The lists have every step's times. A span adds the ids, and the facts of a failure."""
        facts, self.has_done_something = span.attributes, True
        reason = facts.get(schema.STEP_SLOW_REASON)
        is_wanted = span.error is not None or schema.GPU_BUSY in facts
        if reason and (reason != "collective" or self._interval == _LEAST_INTERVAL):
            is_wanted = True
            self._slow_steps.append((span.start, span.end))
        elif not (reason or self._has_ordinary_step):
            is_wanted = self._has_ordinary_step = True
        if is_wanted:
            needed = {k: v for k, v in _ours(facts).items() if k not in _UNREAD_OF_STEPS}
            unpaid = (key for key in schema.TIME_IN.values() if needed.get(key) == 0)
            for key in list(unpaid):
                del needed[key]
            self._rows.append(_row(span, needed))

    def _add_profiled(self, span: SpanRecord, category: str) -> None:
        """Events are only added up, but for the collectives' kernels that may show a wait."""
        facts, duration = span.attributes, span.end - span.start
        is_single = schema.KINETO_COUNT not in facts
        if (
            is_single
            and category == "kernel"
            and schema.COLLECTIVE in facts
            and duration >= _LEAST_WAIT_NS
        ):
            kept = {key: facts[key] for key in (schema.CATEGORY, schema.COLLECTIVE)}
            self._rows.append(Row("", "", "", span.start, span.end, kept, [], None))
        else:
            self._profiled[category][0] += facts.get(schema.KINETO_COUNT, 1)
            self._profiled[category][1] += facts.get(schema.KINETO_TIME, duration)

    def add_logs(self, logs: Iterable[LogRecord]) -> None:
        for record in logs:
            facts = record.attributes
            note = Note(record.time, facts, _hex(record.span_id, 16), _hex(record.trace_id, 32))
            if not facts.keys() & IN_THE_COURIERS_TIME:
                self._last_seen = max(self._last_seen, record.time)
            if schema.STEPS_NUMBERS in facts:
                self._steps.add(facts)
                self.has_stepped = True
            elif schema.OPEN_SPAN in facts:
                self._open_work = [n for n in self._open_work if n.time == note.time] + [note]
            elif schema.SAMPLES in facts:
                self._add_samples(note)
            elif schema.MEMORY_READINGS in facts:
                self._memory.append(note)
            elif schema.ROUTES in facts:
                keys = zip(facts[schema.ROUTES], facts[schema.ROUTE_BUCKETS], strict=True)
                self._routes.update(dict(zip(keys, facts[schema.ROUTE_COUNTS], strict=True)))
            elif schema.RUNNING_FOR not in facts or schema.STALL_ACTIVITY in facts:
                self._notes.append(note._replace(attributes=_ours(facts)))
            self.has_done_something |= schema.STALL_ACTIVITY in facts or bool(
                facts.get(schema.OPEN_SPAN)
            )

    def _add_samples(self, note: Note) -> None:
        """The records of all threads come together, and are kept or left out together."""
        age = abs(note.time - self._sampled_at) / 1e9
        if self._steps.has_slow_step or age >= _SAMPLES_EVERY * self._interval:
            self._sampled_at, self._steps.has_slow_step = note.time, False
        elif age > 1:
            return
        self._samples[note.attributes[schema.SAMPLES_OF]].append(note.attributes[schema.SAMPLES])

    def set_totals(self, points: Points, since: int, now: int) -> None:
        self._points, self._totals_since, self._last_seen = points, since, max(self._last_seen, now)
        self.has_done_something = self.has_done_something or any(
            instrument.name in (schema.STEP_DURATION.name, schema.REGION_CALLS.name)
            for instrument, _ in points
        )

    def _new_totals(self) -> bytes:
        totals = summary_format.encode(
            [
                StoredTotal(
                    instrument.name,
                    {key: str(label) for key, label in labels},
                    Total(value)
                    if instrument.kind == "counter"
                    else Total(value[0], sum(value[2]), value[1]),
                )
                for (instrument, labels), value in self._points.items()
                if instrument.kind != "gauge"
            ]
        )
        earlier, self._sent_totals = self._sent_totals, totals
        return totals if totals != earlier else b""

    def take(self, now: int, is_last: bool) -> Summary:
        lists, left_out = self._steps.take(self._interval)
        steps = self._slow_steps
        waits = [w for w in self._waits if any(start <= w.start <= end for start, end in steps)]
        rows = self._rows + sorted(waits, key=lambda wait: -wait.seconds)[:_MOST_WAITS]
        for category, (count, time) in self._profiled.items():
            facts = {
                schema.CATEGORY: category,
                schema.KINETO_COUNT: count,
                schema.KINETO_TIME: time,
            }
            rows.append(Row("", "", "", 0, 0, facts, [], None))
        notes = (
            self._notes + self._open_work + (_joined_memory(self._memory) if self._memory else [])
        )
        if self._routes:
            notes.append(Note(self._last_seen, counts_as_attributes(self._routes)))
        samples = {key: summary_format.pack_samples(texts) for key, texts in self._samples.items()}
        self._clear()
        return Summary(
            summary_format.VERSION, self.resource, now, self._last_seen, rows, notes,
            list(map(summary_format.pack_steps, lists)), samples,
            self._new_totals(), self._totals_since, left_out, is_last,
        )  # fmt: skip


def _ours(attributes: Attributes) -> Attributes:
    """Without those that the user has set, which may be large, and which no report reads."""
    return {k: v for k, v in attributes.items() if k.startswith(("torch", "code.", "error."))}
