"""CUDA graphs that were skipped or recorded again, late autotuning, and steps hidden in a graph."""

from collections.abc import Hashable, Iterator
from typing import Any

from ... import schema
from ...adapters.compile.cuda_graphs import RECORDED_AGAIN, SKIPPING
from .. import words
from ..run import Row, Run
from .common import Finding, finding_about, group_rows, most_on_one_rank
from .recompiles import names

_MANY_RECORDINGS = 8  # of one graph; torch warns of that many sizes too


def _problems(row: Row) -> Iterator[Hashable]:
    is_late = row.get(schema.AFTER_WARMUP)
    if reason := row.get(schema.GRAPH_SKIP):
        yield "skipped", reason, row.get(schema.GRAPH_SKIP_LOCATION)
    elif row.get(schema.GRAPH_RECORDING):
        yield "recorded", row.function, None
    elif is_late and row.get(schema.KIND) == "autotune":
        yield "autotuned", None, None


def find_cuda_graphs(run: Run) -> Iterator[Finding]:
    for (problem, reason, place), rows in group_rows(run, schema.COMPILE, _problems).items():
        details: dict[str, Any] = {"reason": problem, "function": rows[0].row.function}
        if problem == "skipped":
            message = f"{names(rows)} runs without CUDA graphs: {reason.removeprefix(SKIPPING)}"
            message += f", at {place}." if place else "."
            fix = rows[0].row.get(schema.GRAPH_FIX)
            yield finding_about(run, "cuda_graphs", rows, message, fix, lambda _: 0.0, **details)
        elif problem == "recorded":
            late = [found for found in rows if found.row.get(schema.AFTER_WARMUP)]
            most = max(found.row.get(schema.GRAPH_RECORDING) for found in rows)
            if late or most > _MANY_RECORDINGS:
                message = f"{names(rows)} was recorded as a CUDA graph {words.count(most_on_one_rank(rows), 'time')}"
                message += f"; {most_on_one_rank(late)} after warm-up." if late else "."
                paid = rows if most > _MANY_RECORDINGS else late
                yield finding_about(run, "cuda_graphs", paid, message, RECORDED_AGAIN, **details)
        else:
            kernels = sorted({found.row.get(schema.TUNED_KERNEL) or "a kernel" for found in rows})
            message = f"{names(rows)} was autotuned {words.count(most_on_one_rank(rows), 'time')} "
            message += f"after warm-up ({', '.join(kernels[:3])}{', ...' * (len(kernels) > 3)})."
            yield finding_about(run, "cuda_graphs", rows, message, None, **details)
    captured = group_rows(run, schema.CAPTURED_STEP, lambda row: [row.get(schema.GRAPH_FIX)])
    for fix, rows in captured.items():
        last_step = max((s.start for p in run.processes for s in p.steps.values()), default=0)
        if last_step < max(found.row.start for found in rows) + 10 * 10**9:
            message = "The optimizer was captured in a graph. A replay runs no Python, so no step was seen."
            yield finding_about(run, "cuda_graphs", rows, message, fix, reason="captured_step")
