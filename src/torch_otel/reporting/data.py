"""A report as plain data: what `--json` prints, and what the other forms are made from."""

import collections
from typing import Any

from .. import schema
from . import findings, routes, step_time, summary, wall_time
from .findings.common import Finding, users_line
from .run import Run
from .slow_groups import evaluation_seconds
from .step_series import looked_into

Report = dict[str, Any]


def build(run: Run) -> Report:
    return build_with_findings(run)[0]


def build_with_findings(run: Run) -> tuple[Report, list[Finding]]:
    counts, times = collections.Counter[str](), collections.Counter[str]()
    for process in run.processes:
        counts.update(process.profiled_events)
        times.update(process.profiled_nanoseconds)
    profile = {key: {"count": counts[key], "seconds": ns / 1e9} for key, ns in times.most_common()}
    compiles = [row for _, row in run.rows(schema.COMPILE)]
    warnings, time = list(run.warnings), _time_table(run)
    warnings += summary.short_figures(run)
    if any(series.has_damaged_samples for series in looked_into(run)):
        warnings.append("some stack samples are damaged or cut, so lines and phases may be wrong")
    found = findings.find(run, warnings.append)
    return {
        "run_id": run.id,
        "folder": run.folder and str(run.folder),
        "ranks": run.rank_count,
        "steps": summary.steps_of_run(run),
        "wall_seconds": sum(time.values()),
        "time": time,
        "step_time": step_time.step_time(run),
        "routes": routes.by_route(run),
        "steps_are_requests": routes.are_all_steps_requests(run),
        "phases": step_time.phases(run, time["work"]),
        "phases_on_device": step_time.are_phases_on_device(run),
        "startup": step_time.startup(run, time["startup"]),
        "stack_samples": step_time.sample_count(run),
        "missing_categories": sorted({name for p in run.processes for name in p.missing}),
        "host_time_only": any(p.may_run_ahead and p.steps for p in run.processes),
        "compiles": len(compiles),
        "compile_seconds": sum(row.seconds for row in compiles),
        "compile_phases": summary.compile_phases(run),
        "findings": list(map(_finding, found)),
        "functions": list(map(_function, summary.functions(run).values())),
        "profile": profile,
        "gpu_seconds": summary.gpu_seconds(run),
        "complete": not warnings,
        "warnings": [*warnings, *run.remarks, *_not_sampled(run)],
    }, found


def _time_table(run: Run) -> dict[str, float]:
    time = {**wall_time.by_category(run), "evaluation": 0.0}
    for row, seconds in evaluation_seconds(run).items():
        moved = min(seconds, time[row])
        time[row], time["evaluation"] = time[row] - moved, time["evaluation"] + moved
    return time


def _not_sampled(run: Run) -> list[str]:
    problems = {process.sampling_problem for process in run.processes} - {""}
    return [
        f"stacks were not sampled, so no line of code is named: {text}" for text in sorted(problems)
    ]


def _finding(finding: Finding) -> dict[str, Any]:
    shown = ("kind", "message", "seconds", "rank", "fix")
    location = {"location": users_line(finding.details.get("location"))}
    return {name: getattr(finding, name) for name in shown} | finding.details | location


def _function(function: summary.Function) -> dict[str, Any]:
    return {
        "name": function.name,
        "compiles": function.compiles,
        "recompiles": function.recompiles,
        "compile_seconds": function.compile_seconds,
        "graph_breaks": len(function.graph_breaks),
        "guards": function.guards,
        "calls": max(function.calls, function.calls_with_spans),
        "eager_calls": function.eager_calls,
        "lookup_seconds": function.lookup.mean,
        "pregraph_seconds": function.pregraph.mean,
        "region_seconds": function.region_seconds / function.calls if function.calls else None,
    }
