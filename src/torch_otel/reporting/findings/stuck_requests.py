"""Requests that are stuck while their process is not."""

import collections
from collections.abc import Iterator

from ... import schema
from .. import words
from ..run import Row, Run
from .common import Finding


def find_stuck_requests(run: Run) -> Iterator[Finding]:
    for process in run.processes:
        latest = {process.step_key(row): row for row in process.stuck_requests}
        by_line: dict[str, list[Row]] = collections.defaultdict(list)
        for key in sorted(latest.keys() - process.steps.keys()):
            by_line[latest[key].get(schema.STALL_LOCATION)].append(latest[key])
        for location, (first, *others) in by_line.items():
            number, seconds = first.get(schema.STEP_NUMBER), first.get(schema.STUCK_FOR)
            route = f" ({first.get(schema.STEP_ROUTE)})" if first.get(schema.STEP_ROUTE) else ""
            message = (
                f"Step {number}{route} has been stuck for at least {words.duration(seconds)}, at "
            )
            message += f"{location}. The rest of its process is not held up"
            message += (
                f", but for {words.count(len(others), 'more step')} on that line."
                if others
                else "."
            )
            details = {
                "location": location,
                "step": number,
                "reason": "request",
                "waiting_ranks": [],
            }
            details |= {"stack": first.get(schema.STACK), "route": first.get(schema.STEP_ROUTE)}
            yield Finding("hang", message, seconds, process.rank, None, details)
