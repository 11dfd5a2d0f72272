"""A report as one HTML page with no script and no outside file.

This module works out where the charts' shapes go. The markup is in page.html.
"""

import datetime
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from .. import schema
from ..safety import printable
from . import flame_graph, heat_map, memory_chart, text, words
from .data import Report
from .run import Process, Row, Run, StepKey
from .slowdowns import distinct_slowdowns
from .step_series import looked_into, series_of

_LEFT, _PLOT = 70, 920  # where the plot starts, and its width, in a chart 1,000 wide
_MAX_LANES, _MAX_POINTS, _MAX_NAMES = 32, 2000, 6
Values = dict[str, Any]  # for the template


class _Bar(NamedTuple):
    start: int
    end: int
    style: str
    title: str


def _title(row: Row) -> str:
    is_step = row.name.startswith(schema.STEP)
    what = f"step {row.get(schema.STEP_NUMBER)}" if is_step else row.function
    cause = f": {row.get(schema.CAUSE_DETAIL)}" if row.get(schema.RECOMPILE) else ""
    return f"{what}, {words.duration(row.seconds)}{cause}"


def _compile_bars(process: Process) -> list[_Bar]:
    def style(row: Row) -> str:
        return "recompile" if row.get(schema.RECOMPILE) else "compile"

    rows = process.rows[schema.COMPILE]
    return [_Bar(r.start, r.end, style(r) if r.error is None else "dead", _title(r)) for r in rows]


def _step_bars(process: Process) -> list[_Bar]:
    bars = [
        _Bar(step.start, step.end, "step", f"step {key.number}, {words.duration(step.seconds)}")
        for key, step in process.steps.items()
    ]
    failed = (row for row in process.rows[schema.STEP] if row.error is not None)
    return bars + [_Bar(row.start, row.end, "dead", _title(row)) for row in failed]


def _shapes(bars: list[_Bar], origin: int, length: int) -> Iterator[Values]:
    drawn_until = -math.inf
    for start, end, style, title in bars:
        left, right = (_LEFT + _PLOT * (time - origin) / length for time in (start, end))
        if style != "step" or right > drawn_until + 4:  # a long run has more steps than pixels
            drawn_until, width = right, max(right - left - 0.5, 1.5)
            yield {"style": style, "x": left, "width": width, "title": title}


def _timeline(run: Run) -> Values | None:
    """One lane of steps and compiles for each process, starting at its own first span."""
    shown = [p for p in run.processes if p.steps or p.rows[schema.COMPILE]]
    if not shown:
        return None
    hidden = max(0, len(shown) - _MAX_LANES)
    if hidden:  # the ranks that compiled longest are the ones to look at
        shown.sort(key=lambda p: -sum(row.seconds for row in p.rows[schema.COMPILE]))
    bars = {
        process: (_step_bars(process), _compile_bars(process)) for process in shown[:_MAX_LANES]
    }
    origins = {p: min(bar.start for bar in chain(*both)) for p, both in bars.items()}
    length = max(bar.end - origins[p] for p, both in bars.items() for bar in chain(*both)) or 1
    lanes = [
        {
            "rank": process.rank,
            "steps": _shapes(steps, origins[process], length),
            "compiles": _shapes(compiles, origins[process], length),
        }
        for process, (steps, compiles) in bars.items()
    ]
    return {"lanes": lanes, "hidden": hidden, "seconds": length / 1e9}


def _step_times(run: Run) -> Values | None:
    """Each step's time on its slowest rank, on a logarithmic scale."""
    slowest: dict[StepKey, float] = {}
    for process in run.processes:
        for key, step in process.steps.items():
            slowest[key] = max(step.seconds, slowest.get(key, 1e-6))
    if len(slowest) < 2:
        return None
    powers = {step: math.log10(seconds) for step, seconds in sorted(slowest.items())}
    low, high = math.floor(min(powers.values())), math.floor(max(powers.values())) + 1
    compiles = run.rows(schema.COMPILE)
    recompiles = {p.step_key(row): _title(row) for p, row in compiles if row.get(schema.RECOMPILE)}

    def y(power: float) -> float:
        return 190 - 180 * (power - low) / (high - low)

    last = len(powers) - 1
    points: list[Values] = [
        {"step": step, "x": _LEFT + _PLOT * index / last, "y": y(powers[step])}
        for index, step in enumerate(powers)
    ]
    places = {point["step"]: point["x"] for point in points}
    changes = [
        {"x": places[found.first], "step": found.first.number} for found in distinct_slowdowns(run)
    ]
    # Where there are more steps than pixels, the slowest and the fastest of each few are drawn.
    stride = len(points) // _MAX_POINTS + 1
    parts = (points[first : first + 2 * stride] for first in range(0, len(points), 2 * stride))
    line = [pick(part, key=lambda point: point["y"]) for part in parts for pick in (min, max)]
    return {
        "points": points,
        "line": sorted(line, key=lambda point: point["x"]),
        "changes": changes,
        "recompiles": recompiles,
        "grid": {10.0**power: y(power) for power in range(low, high + 1)},
        "ticks": [points[index] for index in sorted({last * tick // 4 for tick in range(5)})],
    }


def _about(run: Run) -> dict[str, str]:
    def listed(key: str) -> str:
        values = sorted({str(p.resource[key]) for p in run.processes if key in p.resource})
        more = len(values) - _MAX_NAMES
        return ", ".join(values[:_MAX_NAMES]) + f" and {more:,} more" * (more > 0)

    keys = {"Service": schema.SERVICE, "Hosts": schema.HOST, "Torch": schema.TORCH_VERSION}
    keys |= {"Python": schema.PYTHON_VERSION, "GPU": schema.GPU_MODEL}
    facts = {name: listed(key) for name, key in keys.items()}
    if starts := [row.start for _, row in run.rows(schema.STARTUP)]:
        began = datetime.datetime.fromtimestamp(min(starts) / 1e9, datetime.timezone.utc)
        facts["Started"] = f"{began:%Y-%m-%d %H:%M:%S} UTC"
    return {name: value for name, value in facts.items() if value}


def _flame_graphs(run: Run, report: Report) -> list[Values]:
    """Of the first rank, and of the one that the costliest finding about a rank names."""
    named = next(
        (finding["rank"] for finding in report["findings"] if finding["rank"] is not None), None
    )
    blamed = [series_of(p) for p in run.processes if named is not None and p.rank == named][-1:]
    return [
        graph
        for series in dict.fromkeys(looked_into(run)[:1] + blamed)
        for graph in flame_graph.build(series)
    ]


def render(run: Run, report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.globals.update(text=text, duration=words.duration, left=_LEFT, plot=_PLOT)
    costs = [(f["lookup_seconds"] or 0) + (f["pregraph_seconds"] or 0) for f in report["functions"]]
    return environment.get_template("page.html").render(
        report=report,
        timeline=_timeline(run),
        heat_map=heat_map.build(run, _LEFT, _PLOT),
        step_times=_step_times(run),
        about=_about(run),
        flame_graphs=_flame_graphs(run, report),
        row_height=flame_graph.ROW_HEIGHT,
        memory=memory_chart.build(run, _LEFT, _PLOT),
        largest_cost=max(costs, default=0) or 1,
    )
