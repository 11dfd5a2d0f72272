"""A long time before the first step, and its largest part."""

from collections.abc import Iterator

from ... import schema
from .. import step_time, wall_time, words
from ..run import Run
from .common import Finding

_LEAST_SECONDS = 30
_LARGEST_PART = {
    "imports": "imports",
    "process_group": "setting up the process group, which also waits for the last rank to arrive",
    "weights": "loading weights",
    "first_batch": "waiting for the first batch",
    "before_instrument": "what the program did before torch-otel started",
    "other": "other work",
}


def find_slow_startup(run: Run) -> Iterator[Finding]:
    seconds = wall_time.by_category(run)["startup"]
    if seconds < _LEAST_SECONDS:
        return
    parts = step_time.startup(run, seconds)
    part = max(parts, key=parts.__getitem__)
    if part == "other" and any(process.routes for process in run.processes):
        return  # a server's first step begins only when its first request comes
    process = max(next(iter(run.attempts.values())), key=lambda p: step_time.startup_parts(p)[part])
    own, rows = step_time.startup_parts(process), process.rows[schema.STARTUP]
    location = (
        rows[0].get(schema.STARTUP_LOCATION) if rows and own[part] == max(own.values()) else None
    )
    message = (
        f"The start-up took {words.duration(seconds)}, not counting compiles. Its largest part, "
    )
    message += f"{words.duration(parts[part])}, is {_LARGEST_PART[part]}"
    message += f", mostly at {location}." if location else "."
    yield Finding("slow_startup", message, seconds, details={"reason": part, "location": location})
