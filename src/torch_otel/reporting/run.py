"""A run as reports see it: its processes, each with the spans and metric totals that matter."""

import collections
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch_otel_exporters.records import Attributes

from .. import schema


class RowEvent(NamedTuple):
    """An event on a span, such as a graph break or a cache lookup."""

    name: str
    attributes: Attributes


class Row(NamedTuple):
    """One decoded span. Times are Unix nanoseconds, and `error` is None unless it failed."""

    name: str
    id: str
    parent: str
    start: int
    end: int
    attributes: Attributes
    events: list[RowEvent]
    error: str | None
    trace_id: str = ""

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9

    @property
    def function(self) -> str:
        """The compiled function's name, or the kind of compile in brackets if it has none."""
        return str(self.get(schema.FUNCTION) or f"({self.get(schema.KIND, 'compile')})")

    def get(self, key: str, default: Any = None) -> Any:
        return self.attributes.get(key, default)

    def events_named(self, name: str) -> list[Attributes]:
        return [event.attributes for event in self.events if event.name == name]


class Note(NamedTuple):
    """One decoded log record, with the ids of the span that it is about."""

    time: int
    attributes: Attributes
    span_id: str = ""
    trace_id: str = ""

    def as_row(self, name: str = "", seconds: float = 0.0) -> Row:
        start = self.time - round(seconds * 1e9)
        return Row(
            name, self.span_id, "", start, self.time, self.attributes, [], None, self.trace_id
        )


class Wait(NamedTuple):
    """A collective whose duration includes the wait for peers: gloo's call, or a GPU kernel."""

    start: int
    seconds: float
    operation: str


class StepKey(NamedTuple):
    """Names the same step on every rank. Keys sort in the order in which steps ran."""

    restart: int
    epoch: int
    number: int


_times: Any = collections.namedtuple


class Times(_times("Times", schema.CATEGORIES, defaults=[0.0] * len(schema.CATEGORIES))):  # type: ignore[misc]
    """Seconds in each of `schema.CATEGORIES`."""

    __slots__ = ()


_not_own_work = operator.attrgetter(*schema.NOT_OWN_WORK)
NO_TIMES = Times()


class StepTime(NamedTuple):
    """One step on one rank, from its span or from a list of steps."""

    start: int
    seconds: float
    times: Times = NO_TIMES
    gap: float = 0.0  # since the step before it; from a span, only the own work in that time
    before: Times = NO_TIMES  # within the gap
    slow_reason: str = ""
    typical: float = 0.0  # known only from a span
    trace_id: str = ""
    queued: float = 0.0  # see `schema.DEVICE_QUEUED`
    tokens: int = 0
    thread: int = schema.MAIN_THREAD
    skipped: int = 0  # see `schema.STEPS_SKIPPED`
    skipped_seconds: float = 0.0
    on_device: tuple[float, ...] = ()  # the seconds in each of `schema.DEVICE_PHASES`
    route: str = ""
    span_id: str = ""
    is_only_a_span: bool = False  # so it is among the skipped ones of the next listed step

    @property
    def end(self) -> int:
        return self.start + round(self.seconds * 1e9)

    @property
    def own_work(self) -> float:
        """What the rank did itself since its last step: no wait, compile or contention."""
        others: float = sum(_not_own_work(self.times)) + sum(_not_own_work(self.before))
        return self.seconds + self.gap - others


class Series(NamedTuple):
    """One running total of a metric. A total that starts again from zero has a new `start`."""

    metric: str
    labels: frozenset[tuple[str, str]]
    start: int


class Total(NamedTuple):
    """A counter's value, or a histogram's sum with its count and minimum."""

    value: float
    samples: int = 0
    least: float | None = None


class MemoryRecord(NamedTuple):
    """The courier's readings since its last record, and what held when it wrote this one."""

    time: int
    readings: list[int]  # see `schema.MEMORY_READINGS`
    limit: int | None
    left: int | None
    kills: int


class WorkerStart(NamedTuple):
    time: int
    workers: int


@dataclass(eq=False)
class Process:
    """What one process of the job, or one imported file, reported."""

    resource: Attributes = field(default_factory=dict)
    # By the first word of the span's name, in order of start. Of steps, only failed and profiled ones.
    rows: dict[str, list[Row]] = field(default_factory=lambda: collections.defaultdict(list))
    steps: dict[StepKey, StepTime] = field(
        default_factory=dict
    )  # in order; all but interrupted ones
    missing: set[str] = field(default_factory=set)  # the categories that it could not measure
    stalls: list[Row] = field(default_factory=list)  # the courier's records, in order
    gpu_health: list[Row] = field(default_factory=list)  # the same
    stuck_requests: list[Row] = field(default_factory=list)  # the job's own records, in order
    # The number of steps by route and by `schema.ROUTE_BUCKETS`.
    routes: collections.Counter[tuple[str, int]] = field(default_factory=collections.Counter)
    has_step_lists: bool = False
    has_warmed_up: bool = False
    trains: bool = False  # see `schema.STEPS_TRAIN`
    # By `schema.SAMPLES_OF`. They are decoded only for the few ranks that are looked into.
    # Bytes are several of them as a summary packs them.
    samples: dict[int, list[str | bytes]] = field(default_factory=dict)
    sampling_problem: str = ""
    worker_starts: set[WorkerStart] = field(default_factory=set)
    memory: dict[int, MemoryRecord] = field(default_factory=dict)  # by time
    last_seen: int = 0
    states: set[str] = field(default_factory=set)  # see `schema.PROCESS_STATE`
    is_alive: bool = False  # known only from a run folder or from summaries
    spans_seen: set[int] = field(default_factory=set)  # only while the run is being read
    open_work: list[Row] = field(default_factory=list)  # the courier's latest word of it
    interrupted: list[Row] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    totals: dict[Series, Total] = field(default_factory=dict)
    # The number of profiler events, and their time, by category.
    profiled_events: collections.Counter[str] = field(default_factory=collections.Counter)
    profiled_nanoseconds: collections.Counter[str] = field(default_factory=collections.Counter)
    profiled_calls: list[Row] = field(default_factory=list)  # an import has no metrics
    region_spans: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def rank(self) -> int | None:
        return self.resource.get(schema.RANK)

    @functools.cached_property
    def failed_steps(self) -> set[StepKey]:
        return {self.step_key(row) for row in self.rows[schema.STEP] if row.error is not None}

    @property
    def attempt(self) -> int:
        return int(self.resource.get(schema.RESTART_COUNT, 0))

    @property
    def has_device_time(self) -> bool:
        return self.resource.get(schema.STEP_CLOCK) == "device"

    @property
    def may_run_ahead(self) -> bool:
        """Its steps are in host time, and it queues their work on an accelerator."""
        return schema.ACCELERATOR in self.resource and not self.has_device_time

    def step_key(self, row: Row) -> StepKey:
        """The step that a step's or a compile's span belongs to. Its number is -1 if unknown."""
        return StepKey(self.attempt, row.get(schema.STEP_EPOCH, 0), row.get(schema.STEP_NUMBER, -1))

    def waits_in(self, step: Row | StepTime) -> list[Wait]:
        return [wait for wait in self.waits if step.start <= wait.start <= step.end]

    def totals_of(self, metric: str) -> Iterator[tuple[dict[str, str], Total]]:
        """Each total of a metric, with its labels by key."""
        for series, total in self.totals.items():
            if series.metric == metric:
                yield dict(series.labels), total


@dataclass(frozen=True, eq=False)
class Run:
    """All processes of one launch, in order of rank, and warnings about what they may lack."""

    processes: list[Process]
    warnings: list[str]
    folder: Path | None = None
    remarks: tuple[str, ...] = ()  # warnings that do not mean that anything is lacking

    @property
    def id(self) -> str:
        ids = (process.resource.get(schema.RUN_ID) for process in self.processes)
        return str(next(filter(None, ids), self.folder.name if self.folder else "unknown"))

    @property
    def rank_count(self) -> int:
        return len({process.rank or 0 for process in self.processes})

    @property
    def attempts(self) -> dict[int, list[Process]]:
        """The processes of each start of the job, earliest first."""
        found: dict[int, list[Process]] = collections.defaultdict(list)
        for process in self.processes:
            found[process.attempt].append(process)
        return dict(sorted(found.items()))

    def rows(self, name: str) -> Iterator[tuple[Process, Row]]:
        return ((process, row) for process in self.processes for row in process.rows[name])
