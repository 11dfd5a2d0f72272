"""Reports and diffs for a terminal. Every name passes through `printable`."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

from ..safety import printable
from . import words
from .data import Report
from .diff import Change, KeyChange
from .findings.fixes import TIME_THE_DEVICE
from .step_diff import Shift

_MAX_FINDINGS = _MAX_FUNCTIONS = _MAX_ROUTES = 20
FUNCTION_HEADINGS = (
    "function",
    "compiles",
    "compile time",
    "guards",
    "calls",
    "lookup",
    "pre-graph",
    "region",
)


def table(rows: Sequence[Sequence[str]], text_columns: int = 1, widest: int = 60) -> list[str]:
    cells = [[printable(cell)[:widest] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  " + "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]  # fmt: skip


def time_or_dash(seconds: float | None) -> str:
    return words.duration(seconds) if seconds else "-"


def _name_of_a_step(report: Report) -> str:
    return "request" if report["steps_are_requests"] else "step"


def headline(report: Report) -> str:
    parts = [words.count(report["steps"], _name_of_a_step(report))]
    if report["ranks"] > 1 or not report["routes"]:
        parts.insert(0, words.count(report["ranks"], "rank"))
    parts.append(words.count(report["compiles"], "compile"))
    if report["compiles"]:
        parts[-1] += f" in {words.duration(report['compile_seconds'])}"
        parts[-1] += " over all ranks" if report["ranks"] > 1 else ""
    return ", ".join(parts)


def time_heading(report: Report) -> str:
    mean = ", the mean over ranks" if report["ranks"] > 1 else ""
    return f"Wall time: {words.duration(report['wall_seconds'])}{mean}"


def time_shares(report: Report) -> list[tuple[str, float, float]]:
    """Each category with its seconds and its share, largest first, without the negligible."""
    whole = report["wall_seconds"]
    if report["time"]["unknown"] == whole:  # dumps and logs do not tell of it
        return []
    times = sorted(report["time"].items(), key=lambda item: -item[1])
    return [(name, time, time / whole) for name, time in times if time > whole * 0.0005]


def step_line(report: Report) -> str:
    if not (figures := report["step_time"]):
        return ""
    median, p95 = (words.duration(figures[name]) for name in ("median", "p95"))
    line = (
        f"{_name_of_a_step(report).capitalize()} time: {median} (median), {p95} (95th percentile)"
    )
    if rate := figures.get("tokens_per_second"):
        line += f", {rate:,.0f} tokens a second{' over all ranks' if report['ranks'] > 1 else ''}"
    return line


def route_rows(report: Report) -> list[list[str]]:
    return [["route", "requests", "p50", "p99"]] + [
        [row["route"], f"{row['steps']:,}", words.duration(row["p50"]), words.duration(row["p99"])]
        for row in report["routes"][:_MAX_ROUTES]
    ]


def parts_of(report: Report, category: str) -> list[tuple[str, float, float]]:
    """Those of `work` or of `startup`, with their share of it, and without the negligible."""
    parts = {"work": report["phases"], "startup": report["startup"]}.get(category) or {}
    shown = {name: time for name, time in parts.items() if time > report["wall_seconds"] * 0.002}
    if category == "startup" and shown.keys() == {"other"}:
        return []
    return [(name, time, time / report["time"][category]) for name, time in shown.items()]


def _time_rows(report: Report) -> Iterator[list[str]]:
    for name, time, share in time_shares(report):
        yield [name, words.duration(time), f"{share:.1%}"]
        for part, seconds, share_of_it in parts_of(report, name):
            yield [f"  {part}", words.duration(seconds), f"{share * share_of_it:.1%}"]


def unmeasured(report: Report) -> str:
    names = ", ".join(report["missing_categories"])
    notes = [f"Not measured in this job, and so counted as work: {names}."] if names else []
    if report["phases"] and report["phases_on_device"]:
        notes.append("Work is divided into phases by its time on the device.")
    elif report["phases"]:
        notes.append(
            f"Work is divided into phases by about {report['stack_samples']:,} stack samples."
        )
    if report["host_time_only"]:
        notes.append(
            "This job uses an accelerator, and its steps are in host time, which cannot be trusted "
            f"unless each step waits for the device. {TIME_THE_DEVICE}"
        )
    return " ".join(notes)


def function_rows(report: Report) -> list[list[str]]:
    """Without frames that Dynamo only looked at, most of which are the standard library's."""
    return [
        [
            f["name"], f"{f['compiles']:,}", time_or_dash(f["compile_seconds"]), f"{f['guards']:,}", f"{f['calls']:,}",
            *(time_or_dash(f[f"{part}_seconds"]) for part in ("lookup", "pregraph", "region")),
        ]
        for f in report["functions"]
        if f["compile_seconds"] or f["calls"] or f["guards"] or f["lookup_seconds"]
    ]  # fmt: skip


def _paragraph(text: str, first: str, width: int | None) -> str:
    if width is None:  # a pipe or a file gets whole lines, which can be searched
        return first + printable(text)
    indent = " " * len(first)
    wrapper = textwrap.TextWrapper(
        width, first, indent, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(printable(text))


def render(report: Report, wrap: bool) -> str:
    width = min(shutil.get_terminal_size().columns, 120) if wrap else None
    lines = [printable(f"Run {report['run_id']}: {headline(report)}"), ""]
    lines += [step_line(report), ""] if report["step_time"] else []
    lines += [*table(route_rows(report)), ""] if report["routes"] else []
    if rows := list(_time_rows(report)):
        lines += [time_heading(report), *table(rows), *filter(None, [unmeasured(report)]), ""]
    findings = report["findings"]
    lines.append("Findings, costliest first" if findings else "No findings.")
    for finding in findings[:_MAX_FINDINGS]:
        cost = f"{time_or_dash(finding['seconds']):>9}  "
        lines.append(_paragraph(finding["message"], cost, width))
        if finding["fix"]:
            lines.append(_paragraph(f"Fix: {finding['fix']}", " " * 11, width))
    if len(findings) > _MAX_FINDINGS:
        lines.append(f"  ... and {len(findings) - _MAX_FINDINGS} more; see --json or --html")
    if phases := report["compile_phases"]:
        rows = [[name, words.duration(seconds)] for name, seconds in phases.items()]
        lines += ["", "Compile time by phase", *table(rows)]
    if report["functions"]:
        lines += ["", "By function (lookup, pre-graph and region are mean host time for a call)"]
        lines += table([FUNCTION_HEADINGS, *function_rows(report)[:_MAX_FUNCTIONS]])
    if profile := report["profile"].items():
        rows = [[name, f"{p['count']:,}", words.duration(p["seconds"])] for name, p in profile]
        lines += ["", "Profiled events (nested events count in each)"]
        lines += table([["category", "events", "time"], *rows])
    if gpu := report["gpu_seconds"]:
        rows = [[name.replace("_", " "), words.duration(seconds)] for name, seconds in gpu.items()]
        lines += ["", "GPU time in profiled steps", *table(rows)]
    return "\n".join(lines)


def render_diff(changes: list[Change], shifts: list[Shift], keys: list[KeyChange]) -> str:
    rows = [["function", "measure", "before", "after", "change", ""]]
    for change in sorted(
        changes, key=lambda c: ("step time" not in c.measure, not c.is_regression)
    ):
        show = words.duration if change.measure.endswith("time") else "{:,g}".format
        percent = f"{change.after / change.before - 1:+.0%}" if change.before else "new"
        verdict = "REGRESSION" if change.is_regression else ""
        values = show(change.before), show(change.after)
        rows.append([change.function or "(all)", change.measure, *values, percent, verdict])
    lines = table(rows, text_columns=2)
    if shifts:
        lines.append("What changed in a step")
    for shift in shifts:
        times = f"{time_or_dash(shift.before):>8} -> {time_or_dash(shift.after):>8}"
        lines.append(printable(f"  {times}  {shift.kind} {shift.name}"))
    for function, parts in keys:
        lines.append(printable(f"The cache key of {function} changed in: {', '.join(parts)}"))
    regressions = sum(change.is_regression for change in changes)
    lines.append(f"{words.count(regressions, 'regression')}." if regressions else "No regressions.")
    return "\n".join(lines)
