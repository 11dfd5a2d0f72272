"""A finding as a `torch.finding` span, linked to the step that shows it."""

import hashlib
from collections.abc import Iterator

from torch_otel_exporters.records import Link, SpanRecord, random_id

from .. import schema
from .findings.common import Finding, users_line
from .run import Process, Run

_WHAT_IT_IS_ABOUT = (
    "reason",
    "function",
    "cause",
    "outcome",
    "stage",
    "file",
    "line",
    "memory",
    "cache",
)
_HAPPEN_ONCE = ("hang", "long_running", "restart")


def id_of(run_id: str, finding: Finding) -> str:
    """It stays the same while the finding's figures grow, whoever makes the finding."""
    details = finding.details
    about = [details.get(key) for key in _WHAT_IT_IS_ABOUT]
    about += [details.get("step"), details.get("attempt")] if finding.kind in _HAPPEN_ONCE else []
    key = run_id, finding.kind, finding.rank, users_line(details.get("location")), about
    return hashlib.sha256(repr(key).encode(errors="replace")).hexdigest()[:32]


def _evidence(finding: Finding, processes: list[Process]) -> Iterator[tuple[str, str]]:
    """The ids of traces and spans that show the finding, the best first."""
    trace_id, number = finding.details.get("trace_id"), finding.details.get("step")
    for process in processes if finding.spans else ():
        rows = (row for named in process.rows.values() for row in named)
        yield from ((row.trace_id, row.id) for row in rows if row.id in finding.spans)
    for process in processes:
        open_steps = (*process.stalls[::-1], *process.stuck_requests[::-1], *process.interrupted)
        for row in open_steps if number is not None else ():
            if row.get(schema.STEP_NUMBER) == number:
                yield row.trace_id, row.id
        for key, step in process.steps.items() if trace_id or number is not None else ():
            if step.trace_id == trace_id or key.number == number:
                yield step.trace_id, step.span_id
    # What most steps show is seen in any ordinary one.
    for process in processes if not trace_id and number is None else ():
        steps = reversed(process.steps.values())
        yield from ((step.trace_id, step.span_id) for step in steps if not step.slow_reason)


def span_for(run: Run, finding: Finding, now: int) -> SpanRecord:
    processes = [p for p in reversed(run.processes) if finding.rank in (None, p.rank)]
    trace_id, span_id = next(filter(all, _evidence(finding, processes)), (None, ""))
    parts = {
        **{name: getattr(finding, name) for name in ("kind", "message", "fix", "rank")},
        "seconds": float(finding.seconds),
        "location": users_line(finding.details.get("location")),
        "trace_id": trace_id,
    }
    attributes = {schema.OF_FINDING[name]: value for name, value in parts.items()}
    attributes |= {
        schema.RUN_ID: run.id,
        schema.MESSAGE: finding.message,
        schema.STACK: finding.details.get("stack"),
    }
    known = {key: value for key, value in attributes.items() if value is not None}
    links = [Link(int(trace_id, 16), int(span_id, 16))] if trace_id else []
    # With its id as the trace id, a search for findings tells which have been sent.
    ids = int(id_of(run.id, finding), 16), random_id(8), 0
    return SpanRecord(*ids, schema.FINDING, now, now, known, links=links)
