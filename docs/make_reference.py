"""Writes telemetry.md from torch_otel.schema. With --check, only says whether it is current."""

import sys
from pathlib import Path

from torch_otel import schema

PAGE = Path(__file__).with_name("telemetry.md")
INTRODUCTION = """# Telemetry reference

<!-- Made by make_reference.py from schema.py. -->

A span is known by the first word of its name. An attribute that is not known is left out, never
guessed. Attributes marked † can hold user values or source text; `capture_values=False` drops them.
*The courier* is [the process that exports a job's data](delivery.md),
and *detail ranks* are [the first eight](clusters.md#large-jobs).
"""


def render() -> str:
    lines = [INTRODUCTION]
    for title, entries in schema.SECTIONS.items():
        lines += [f"## {title}", "", "| name | kind | meaning |", "|---|---|---|"]
        for entry in entries:
            kind = f"**{entry.kind}**" if entry.kind in ("span", "event") else entry.kind
            lines.append(f"| `{entry.name}`{' †' * entry.private} | {kind} | {entry.description} |")
        lines.append("")
    lines += ["## Metrics", "", "They count everything, however spans are sampled.", ""]
    lines += ["| name | kind | unit | labels | meaning |", "|---|---|---|---|---|"]
    for metric, labels in schema.METRICS.items():
        names = ", ".join(f"`{label}`" for label in labels)
        lines.append(
            f"| `{metric.name}` | {metric.kind} | `{metric.unit}` | {names} | {metric.description} |"
        )
    return "\n".join(lines) + "\n"


if "--check" not in sys.argv:
    PAGE.write_text(render(), encoding="utf-8")
elif PAGE.read_text(encoding="utf-8") != render():
    sys.exit("docs/telemetry.md is out of date; run python docs/make_reference.py")
