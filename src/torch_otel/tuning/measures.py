"""What one trial measured, and how two trials compare."""

import bisect
import itertools
import json
import math
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from .. import schema
from .._torch import settings
from .._torch.settings import Setting
from ..adapters.compile import remedies
from ..importers.source import BadInput
from ..reporting import findings, payback
from ..reporting.findings import recompiles
from ..reporting.findings.common import Finding
from ..reporting.run import Process, Run
from ..reporting.run_folder import read_run
from ..reporting.step_series import series_of

_LEAST_TIMES, _BLOCKS = 3, 5
_LEAST_CHANGE = 0.1  # two runs of one program differ by less
_TOLERANCE = 0.01  # of the sum of a result's magnitudes; fused kernels round differently
_ABOUT_COMPILES = (
    "recompiles",
    "eager_fallback",
    "graph_breaks",
    "slow_compile",
    "not_compiled",
    "compile_failed",
)
# A tensor is summarised by its shape, its sum, and the sum of its magnitudes.
Summary = tuple[list[int], float, float]


class Trial(NamedTuple):
    name: str
    settings: list[Setting]
    error: str | None
    graphs: int = 0
    graph_breaks: int = 0
    eager_frames: int = 0  # that hit the limit, or that Dynamo gave up
    compile_seconds: float = 0.0
    unit: str = "step"  # or `call`, for a program without steps
    times: tuple[float, ...] = ()  # of each step in which nothing was compiled
    results: tuple[list[Summary], ...] = ()  # of the first compiled calls
    suggested: tuple[Setting, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def _block_means(self) -> list[float]:
        count = min(_BLOCKS, len(self.times))
        edges = [len(self.times) * at // count for at in range(count + 1)]
        return [statistics.fmean(self.times[a:b]) for a, b in itertools.pairwise(edges)]

    @property
    def step_seconds(self) -> float | None:
        """The median of a few means, which counts steps of every size and no single stall."""
        return statistics.median(self._block_means) if len(self.times) >= _LEAST_TIMES else None

    def speed_against(self, other: "Trial") -> int:
        """1 if its steps are measurably slower, -1 if they are faster, and else 0."""
        own, others = self.step_seconds, other.step_seconds
        if own is None or others is None or self.unit != other.unit:
            return 0
        spreads = (
            statistics.median(abs(mean - (t.step_seconds or 0)) for mean in t._block_means)
            for t in (self, other)
        )
        is_measurable = abs(own - others) > max(_LEAST_CHANGE * min(own, others), 2 * sum(spreads))
        return (1 if own > others else -1) * is_measurable

    def has_results_of(self, other: "Trial") -> bool | None:
        """None if no result can be compared."""
        pairs = list(zip(self.results, other.results, strict=False))
        if not any(own for own, _ in pairs):
            return None
        return all(
            len(own) == len(others) and all(map(_is_close, own, others)) for own, others in pairs
        )


def _is_close(one: Summary, other: Summary) -> bool:
    is_finite = math.isfinite(one[2] + other[2])
    margin = _TOLERANCE * max(one[2], other[2]) if is_finite else 0.0
    sums = zip(one[1:], other[1:], strict=True)
    return one[0] == other[0] and all(
        a == b or abs(a - b) <= margin or (math.isnan(a) and math.isnan(b)) for a, b in sums
    )


def _times(process: Process, starts: list[int]) -> tuple[str, tuple[float, ...]]:
    """A call lasts until the next one begins, since the device may still be at work when it returns."""
    if len(process.steps) > _LEAST_TIMES:
        pieces = series_of(process).warm
        return "step", tuple(piece.net_seconds for piece in pieces for _ in range(piece.steps))
    compiling = {bisect.bisect(starts, row.start) - 1 for row in process.rows[schema.COMPILE]}
    intervals = enumerate(itertools.pairwise(starts))
    return "call", tuple(
        (end - start) / 1e9 for at, (start, end) in intervals if at and at not in compiling
    )


def _suggested(run: Run) -> tuple[Setting, ...]:
    """These include the causes that cost too little for a finding."""
    events = (
        event
        for _, row in run.rows(schema.COMPILE)
        for event in row.events_named(schema.GRAPH_BREAK)
    )
    found = list(filter(None, map(remedies.from_attributes, events)))
    for rows in recompiles.by_cause(run):
        found += recompiles.remedies_for(rows)
        if recompiles.hits_limit(rows):
            found.append(remedies.raised_limit(recompiles.needed_limit(rows)))
    return tuple(settings.merged(remedy.setting for remedy in found if remedy.setting))


def _error(folder: Path, status: int) -> str | None:
    lines = (folder / "output").read_bytes()[-65536:].decode(errors="replace").splitlines()
    raised = (
        line
        for line in reversed(lines)
        if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception|Hit|Unsupported)\b", line)
    )
    last = next(
        (line for line in raised if "ChildFailedError" not in line), lines[-1] if lines else ""
    )
    ending = f"exit status {status}" if status > 0 else f"signal {-status}"
    return ending + f": {last[:200]}" * bool(last) if status else None


def read(folder: Path, name: str, chosen: list[Setting], status: int) -> Trial:
    trial = Trial(name, chosen, _error(folder, status))
    try:
        run = read_run(folder / "run")
    except (BadInput, OSError):  # a job that has neither steps nor compiles leaves nothing
        run = Run([Process()], [])
    files = sorted(folder.glob("calls-*.json"))
    calls: dict[str, Any] = (
        json.loads(files[0].read_text()) if files else {"starts": [], "results": []}
    )
    pid = files[0].stem.rpartition("-")[2] if files else ""
    timed = max(
        run.processes,
        key=lambda process: (str(process.resource.get(schema.PID)) == pid, len(process.steps)),
    )
    rows = max((process.rows[schema.COMPILE] for process in run.processes), key=len)
    outcomes = [row.get(schema.OUTCOME) for row in rows if row.get(schema.KIND) == "forward"]
    unit, times = _times(timed, calls["starts"])
    return trial._replace(
        graphs=sum(
            row.get(schema.KIND) == "forward" and bool(row.get(schema.OP_COUNT)) for row in rows
        ),
        graph_breaks=len({place for row in rows for place in row.get(schema.BREAK_PLACES, ())}),
        eager_frames=len(outcomes) - outcomes.count("compiled"),
        compile_seconds=payback.compile_seconds(run),
        unit=unit,
        times=times,
        results=tuple(calls["results"]),
        suggested=_suggested(run),
        findings=tuple(f for f in findings.find(run, lambda _: None) if f.kind in _ABOUT_COMPILES),
    )
