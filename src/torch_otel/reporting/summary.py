"""Where a run's compile time and per-call time went."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_otel_exporters import records
from torch_otel_exporters.records import Attributes

from .. import schema
from . import caches, words
from .run import Process, Row, Run, Total


class BreakPlace(NamedTuple):
    """Where a graph breaks, and on what kind of code."""

    file: str | None
    line: int | None
    kind: str | None


@dataclass
class Timing:
    """The durations of many calls: their number, their sum and the shortest."""

    samples: int = 0
    seconds: float = 0.0
    least: float | None = None

    @property
    def mean(self) -> float | None:
        return self.seconds / self.samples if self.samples else None

    def add(self, total: Total) -> None:
        self.samples += total.samples
        self.seconds += total.value
        if total.least is not None:
            self.least = min(total.least, self.least or total.least)


@dataclass
class Function:
    """One compiled function, summed over all ranks."""

    name: str
    compiles: int = 0
    recompiles: int = 0
    expected_recompiles: int = 0  # of those; see `schema.EXPECTED`
    compile_seconds: float = 0.0
    graph_breaks: set[BreakPlace] = field(default_factory=set)
    guards: int = 0  # of its largest entry
    largest_entry: Attributes = field(default_factory=dict)
    calls: int = 0
    calls_with_spans: int = 0  # more than `calls` only if a process died before it counted them
    eager_calls: int = 0
    region_seconds: float = 0.0
    lookup: Timing = field(default_factory=Timing)
    pregraph: Timing = field(default_factory=Timing)


def break_place(event: Attributes) -> BreakPlace:
    return BreakPlace(event.get(schema.FILE), event.get(schema.LINE), event.get(schema.BREAK_TYPE))


class _Functions(dict[str, Function]):
    """Functions by name, each made when it is first asked for."""

    def __missing__(self, name: str) -> Function:
        self[name] = Function(name)
        return self[name]


@caches.remember()
def functions(run: Run) -> dict[str, Function]:
    """Functions by name, longest compiled first. All callers for a run share one result."""
    found = _Functions()
    for _, row in run.rows(schema.COMPILE):
        function = found[row.function]
        function.compiles += 1
        function.recompiles += bool(row.get(schema.RECOMPILE))
        function.expected_recompiles += bool(
            row.get(schema.EXPECTED) and not row.get(schema.AFTER_WARMUP)
        )
        function.compile_seconds += row.seconds
        function.graph_breaks.update(map(break_place, row.events_named(schema.GRAPH_BREAK)))
        guards = row.get(schema.GUARDS_COUNT) or row.get(schema.GUARD_COUNT, 0)
        if guards > function.guards:
            function.guards, function.largest_entry = guards, row.attributes
    for process in run.processes:
        _add_metrics(found, process)
        _add_profiled_calls(found, process)
        for name in found.keys() & process.region_spans.keys():
            found[name].calls_with_spans += process.region_spans[name]
    return dict(sorted(found.items(), key=lambda item: -item[1].compile_seconds))


def _add_metrics(found: _Functions, process: Process) -> None:
    def function(labels: dict[str, str]) -> Function:
        return found[labels.get(schema.FUNCTION, schema.UNKNOWN_FUNCTION)]

    for labels, total in process.totals_of(schema.REGION_CALLS.name):
        function(labels).calls += int(total.value)
    for labels, total in process.totals_of(schema.REGION_TIME.name):
        function(labels).region_seconds += total.value
    for labels, total in process.totals_of(schema.LOOKUPS.name):
        if labels.get(schema.LOOKUP_RESULT) == "eager":
            function(labels).eager_calls += int(total.value)
    for labels, total in process.totals_of(schema.SKIPPED_CALLS.name):
        function(labels).eager_calls += int(total.value)
    for labels, total in process.totals_of(schema.LOOKUP_DURATION.name):
        function(labels).lookup.add(total)
    for labels, total in process.totals_of(schema.PREGRAPH_DURATION.name):
        function(labels).pregraph.add(total)


def _add_profiled_calls(found: _Functions, process: Process) -> None:
    """Take from profiler events whatever no metric measured.

    An imported file has no metrics at all, and a job without the native tap times no lookups.
    """
    measured = {series.metric for series in process.totals}
    regions = {row.id: row for row in process.profiled_calls if row.name.startswith(schema.REGION)}
    nested: collections.Counter[str] = collections.Counter()
    for row in regions.values():
        nested[row.parent] += row.end - row.start
    for row in process.profiled_calls:
        named = regions.get(row.parent, row) if row.name == schema.PREGRAPH else row
        name = named.get(schema.FUNCTION) or f"(entry {named.get(schema.COMPILE_ID, 'unknown')})"
        sample = Total(row.seconds, 1, row.seconds)
        if row.name.startswith(schema.LOOKUP) and schema.LOOKUP_DURATION.name not in measured:
            found[name].lookup.add(sample)
        elif row.name == schema.PREGRAPH and schema.REGION_CALLS.name not in measured:
            found[name].pregraph.add(sample)
        elif row.id in regions and schema.REGION_CALLS.name not in measured:
            found[name].calls += 1
            found[name].region_seconds += row.seconds - nested[row.id] / 1e9


_OWN_PHASES = {
    "forward": "Dynamo",
    "cuda_graph": "CUDA graphs",
    "autotune": "Autotuning",
    "triton": "Triton",
}


def compile_phases(run: Run) -> dict[str, float]:
    """Compile seconds by phase. Torch's totals nest, so each is given less the one inside it."""
    phases: dict[str, float] = collections.defaultdict(float)
    for _, row in run.rows(schema.COMPILE):
        inductor = min(row.get(schema.INDUCTOR_TIME, 0.0), row.seconds)
        backend = min(max(row.get(schema.AOT_TIME, 0.0), inductor), row.seconds)
        phases["Inductor"] += inductor
        phases["AOTAutograd and backend"] += backend - inductor
        phases[_OWN_PHASES.get(row.get(schema.KIND), "other")] += row.seconds - backend
    longest_first = sorted(phases.items(), key=lambda phase: -phase[1])
    return {name: seconds for name, seconds in longest_first if seconds}


def is_first_compile(row: Row) -> bool:
    return not row.get(schema.RECOMPILE) and not row.get(schema.AFTER_WARMUP)


def working_seconds(run: Run) -> float:
    """From a process's first span to its last, less the first compiles, which every job pays."""
    longest = 0.0
    for process in run.processes:
        rows = [row for named in process.rows.values() for row in named]
        steps = list(process.steps.values())
        edges = [(r.start, r.end) for r in rows if r.name != schema.STARTUP]
        edges += [(step.start, step.end) for step in steps[:1] + steps[-1:]]
        whole = (max(e for _, e in edges) - min(s for s, _ in edges)) / 1e9 if edges else 0.0
        first = sum(row.seconds for row in process.rows[schema.COMPILE] if is_first_compile(row))
        calls = sum(total.value for _, total in process.totals_of(schema.REGION_TIME.name))
        longest = max(longest, whole - first, calls)
    return longest


def step_count(process: Process) -> int:
    counted = sum(total.samples for _, total in process.totals_of(schema.STEP_DURATION.name))
    cut_short = sum(row.get(schema.INTERRUPTED, False) for row in process.rows[schema.STEP])
    return max(counted, len(process.steps) + cut_short)


def by_rank(run: Run) -> dict[int | None, list[Process]]:
    """Where there are ranks, a process without one is their launcher or a helper, and is left out."""
    ranks: dict[int | None, list[Process]] = collections.defaultdict(list)
    for process in run.processes:
        ranks[process.rank].append(process)
    if len(ranks) > 1:
        ranks.pop(None, None)
    return ranks


def steps_of_run(run: Run) -> int:
    """Ranks take the same steps, and a restart takes them again. Other processes add their own."""
    counts: collections.Counter[tuple[int | None, int]] = collections.Counter()
    for rank, processes in by_rank(run).items():
        for process in processes:
            counts[rank, process.attempt] += step_count(process)
    return max(counts.values())


def short_figures(run: Run) -> list[str]:
    """The reasons, if any, why the run's counts and times are short or only a sample."""
    processes = run.processes
    dropped = sum(t.value for p in processes for _, t in p.totals_of(schema.DROPPED.name))
    has_died = any(process.interrupted for process in processes)
    is_sampled = any(
        process.steps
        and not (process.totals or process.interrupted or process.is_alive)
        and schema.IMPORTED_FROM not in process.resource
        for process in processes
    )
    reasons = {
        "a process died, so counts of calls and steps may lack its last seconds": has_died,
        "a process skipped its exit hooks, so counts of calls and steps may lack its last second": (
            not has_died and any(records.CUT_SHORT in process.states for process in processes)
        ),
        "the job is still running, so these figures are not its last": any(
            process.is_alive for process in processes
        ),
        "it holds no metrics, so steps and calls are counted from their spans, which are a sample": is_sampled,
        "some of its telemetry was dropped": dropped,
    }
    return [reason for reason, holds in reasons.items() if holds] + _left_out(run)


def _left_out(run: Run) -> list[str]:
    """Warnings about ranks that left nothing, and steps that the ranks' totals do not have."""
    jobs = [p for p in run.processes if schema.IMPORTED_FROM not in p.resource]
    size = max((process.resource.get(schema.WORLD_SIZE, 0) for process in jobs), default=0)
    missing = set(range(size)) - {process.rank for process in run.processes}
    warnings = [f"it has nothing from {words.ranks(missing)}"] if missing else []
    others = [] if None in by_rank(run) else [p for p in run.processes if p.rank is None]
    steps = sum(map(step_count, others))
    what = f"{words.count(steps, 'step')} of processes that are not ranks"
    return warnings + ([f"the count of steps and the wall time leave out {what}"] if steps else [])


def gpu_rows(process: Process) -> list[Row]:
    """The spans that have a profile's figures."""
    kinds = (schema.STEP, schema.PROFILE, schema.GPU_SUMMARY)
    return [
        row for kind in kinds for row in process.rows[kind] if schema.GPU_BUSY in row.attributes
    ]


def gpu_seconds(run: Run) -> dict[str, float]:
    names = {
        "busy": schema.GPU_BUSY,
        "idle": schema.GPU_IDLE,
        "exposed_communication": schema.GPU_EXPOSED,
    }
    rows = [row for process in run.processes for row in gpu_rows(process)]
    return {name: sum(row.get(key, 0.0) for row in rows) for name, key in names.items() if rows}


def key_parts(event: Attributes) -> dict[str, str]:
    return dict(part.partition("=")[::2] for part in event.get(schema.CACHE_PARTS, ()))


def differing_parts(first: Attributes, second: Attributes) -> list[str]:
    """The parts in which two cache keys differ; none if either does not list its parts."""
    one, other = key_parts(first), key_parts(second)
    parts = one.keys() | other.keys() if one and other else ()
    return sorted(part for part in parts if one.get(part) != other.get(part))


class GraphName(NamedTuple):
    """Names one graph of one compile. `position` counts the graphs of that compile."""

    function: str
    compile_id: str | None
    kind: str | None
    position: int


def graph_keys(process: Process) -> dict[GraphName, Attributes]:
    """A process's FX graph cache lookups, under keys that match those of another rank or run.

    An AOTAutograd hit makes no such lookup, and so has no entry here.
    """
    return {
        GraphName(row.function, row.get(schema.COMPILE_ID), row.get(schema.KIND), index): event
        for row in process.rows[schema.COMPILE]
        for index, event in enumerate(
            e for e in row.events_named(schema.CACHE) if e.get(schema.CACHE_NAME) == "fx_graph"
        )
    }
