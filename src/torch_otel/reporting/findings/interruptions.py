"""Why the job ended or was restarted: the rank that failed first, and what the others then did."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import schema
from .. import stuck_ranks, summary, wall_time, words
from ..run import Process, Row, Run
from .common import Finding
from .gpu_health import with_gpu_health
from .memory import out_of_memory

_ABOUT_A_PEER = re.compile(
    r"gloo/|NCCL|Dist(?:Backend|Network|Store)Error|Connection (?:closed|reset) by peer"
)
_OF_A_CHILD = re.compile(r"torch\.multiprocessing\.spawn\.Process(?:Raised|Exited)Exception")
_TIMED_OUT = re.compile(r"(?i)timed? ?out")
# How far apart two deaths must be for their order to be known, on one host and on two.
_ON_ONE_HOST, _ON_TWO_HOSTS = 60_000_000, 2 * 10**9
_LAST_READING_NS = 60 * 10**9
_KILLED_WITH_COURIER = (
    "Unless it still runs, it died, and the process that exports its data was killed too."
)
LONGER_TIMEOUT = "Give the process group a `timeout` that is longer than the compile."


class _End(NamedTuple):
    """How one process ended."""

    process: Process
    rows: list[Row]  # the span that failed, or those that were open, outermost first
    error: str | None  # None if it was killed

    @property
    def time(self) -> int:
        return self.rows[0].end

    @property
    def step(self) -> int | None:
        return next(
            (r.get(schema.STEP_NUMBER) for r in self.rows if schema.STEP_NUMBER in r.attributes),
            None,
        )

    @property
    def signal(self) -> str | None:
        return self.rows[0].attributes.get(schema.SIGNAL)

    @property
    def was_only_last_seen(self) -> bool:
        """Then its time is only that of the last record."""
        return schema.OPEN_SPAN in self.rows[0].attributes

    @property
    def follows_a_peer(self) -> bool:
        if self.error is not None:
            return bool(_ABOUT_A_PEER.search(self.error))
        return any(row.get(schema.COLLECTIVE) or row.get(schema.IN_FLIGHT) for row in self.rows)

    @property
    def message(self) -> str:
        who = f"Rank {self.process.rank}" if self.process.rank is not None else "The process"
        if self.was_only_last_seen:
            taken = words.count(summary.step_count(self.process), "step")
            doing = _doing(self.rows) if self.rows[0].name else f"after {taken}"
            return f"{who} was last seen {doing}. {_KILLED_WITH_COURIER}"
        if self.error is None:
            return f"{who} died {_doing(self.rows)}." + (
                f" It got {self.signal}." if self.signal else ""
            )
        where = "" if self.step is None else f" in step {self.step}, its last"
        return f"{who} failed{where}{_last_wait(self.process, self.rows[0])}{self.cause}."

    @property
    def location(self) -> str | None:
        return self.rows[0].attributes.get(schema.ERROR_LOCATION)

    @property
    def cause(self) -> str:
        is_retold = schema.OUT_OF_MEMORY["requested"] in self.rows[0].attributes
        error = self.rows[0].get(schema.ERROR_TYPE) if is_retold else words.error(self.error)
        return f" ({error})" + (f" at {self.location}" if self.location else "")

    @property
    def has_own_error(self) -> bool:
        return self.error is not None and not self.follows_a_peer

    def is_like(self, other: "_End") -> bool:
        """The same exception from the same line. Its message may hold a rank's own figures."""
        kinds = {end.rows[0].get(schema.ERROR_TYPE) for end in (self, other)}
        is_same = self.location == other.location if self.location else self.error == other.error
        return self.has_own_error and other.has_own_error and len(kinds) == 1 and is_same


def _end_of(process: Process) -> _End | None:
    failed = stuck_ranks.failure(process)
    rows = sorted(process.interrupted, key=lambda row: row.start)
    # A server goes on after a request that failed, so a later death is another matter.
    if failed and not (rows and rows[0].end > failed.end + 30 * 10**9):
        return _End(process, [failed], failed.error)
    return _End(process, rows, None) if rows else None


def _first(ends: list[_End], processes: list[Process]) -> _End | None:
    """None if the records do not tell. A launcher kills every rank soon after one has failed."""
    stuck = stuck_ranks.stuck_ranks(tuple(processes))
    hung = [culprit.process for culprit in stuck_ranks.verdict(stuck, processes).culprits]
    own = [end for end in ends if end.process in hung] or [e for e in ends if not e.follows_a_peer]
    raised = [end for end in own if end.error is not None]
    first, *rest = sorted(raised or own, key=lambda end: end.time) or [None]  # type: ignore[list-item]
    if first is None or not rest:
        return first
    if not raised and any(end.was_only_last_seen for end in own):
        return None
    # A launcher stops the other ranks with SIGTERM, and a scheduler gives all the same signal.
    others = {end.signal for end in ends if end is not first} - {None}
    if first.signal not in (None, "SIGTERM") and others == {"SIGTERM"}:
        return first
    hosts = {end.process.resource.get(schema.HOST) for end in (first, rest[0])}
    margin = _ON_TWO_HOSTS if len(hosts) > 1 else 0 if raised else _ON_ONE_HOST
    return first if rest[0].time - first.time > margin else None


def _outlasting_compile(
    ends: list[_End], processes: list[Process]
) -> tuple[Process, Row, _End] | None:
    """A compile that was going on a second before the first timeout, on a rank that did not wait."""
    timeouts = [end for end in ends if end.follows_a_peer and _TIMED_OUT.search(end.error or "")]
    # NCCL's watchdog aborts the process instead of raising.
    timeouts += [end for end in ends if end.error is None and end.rows[0].get(schema.IN_FLIGHT)]
    victim = min(timeouts, key=lambda end: end.time, default=None)
    for process in processes if victim else ():
        for row in process.rows[schema.COMPILE]:
            assert victim is not None
            is_across = row.start < victim.time - 10**9 < row.end
            killed_first = row.get(schema.INTERRUPTED) and row.end < victim.time + _ON_ONE_HOST
            if (
                is_across
                and process is not victim.process
                and not (killed_first and victim.error is None)
            ):
                return process, row, victim
    return None


def _explain(ends: list[_End], processes: list[Process]) -> Iterator[Finding]:
    details: dict[str, Any]
    if found := _outlasting_compile(ends, processes):
        process, row, victim = found
        operation = re.search(r" (\S+) \[", "".join(victim.rows[0].get(schema.IN_FLIGHT, ())[:1]))
        waits = [wait.operation for wait in victim.process.waits[-1:]]
        name = operation[1] if operation else waits[0] if waits else "a collective"
        ending = "timed out" if victim.error else "died"
        message = f"Rank {victim.process.rank} {ending} in {name} because rank {process.rank} "
        message += (
            f"was still compiling {row.function}, for at least {words.duration(row.seconds)}."
        )
        details = {
            "cause": "compile",
            "function": row.function,
            "step": row.get(schema.STEP_NUMBER),
        }
        details["open_spans"] = [open_row.name for open_row in process.interrupted]
        peers = [end for end in ends if end.process is not process]
        yield Finding(
            "interrupted",
            message,
            row.seconds,
            process.rank,
            LONGER_TIMEOUT,
            details | _peers(peers),
        )
        return
    first = ends[0] if len(processes) == 1 else _first(ends, processes)
    raised = first or next((end for end in ends if end.has_own_error), None)
    alike = [end for end in ends if raised and end.is_like(raised)]
    if len(alike) > 1 and (first or all(end in alike for end in ends if end.has_own_error)):
        yield _with_memory(_failed_alike(alike, [end for end in ends if end not in alike]), alike)
        return
    if first is None and len(ends) > 1:
        message = f"{words.ranks(end.process.rank for end in ends).capitalize()} ended early, and the records do not "
        message += f"tell that one was first. {' '.join(end.message for end in ends[:2])}"
        details = {"open_spans": [row.name for row in ends[0].rows], "step": ends[0].step}
        seconds = ends[0].rows[0].seconds
        yield _with_memory(
            Finding("interrupted", message, seconds, details=details | _peers(ends)), ends
        )
        return
    end = first or ends[0]
    message = end.message
    peers = [other for other in ends if other is not first] if first else []
    if peers:
        message += _afterwards(peers)
    elif first is None:
        message += " It was waiting for a peer, which left no record of its end."
    rank = end.process.rank if first else None
    was_idle = end.process.routes and end.rows[0].name == schema.OUTSIDE_STEPS
    seconds = 0.0 if was_idle else end.rows[0].seconds
    finding = Finding(
        "interrupted",
        message,
        seconds,
        rank,
        None,
        _details(end, peers),
    )
    finding = _with_memory(finding, [end])
    if first and finding.kind == "interrupted":  # the courier reads NVML once more after the end
        finding = with_gpu_health(finding, end.process, end.time, end.time + _LAST_READING_NS)
    yield finding


def _with_memory(finding: Finding, ends: list[_End]) -> Finding:
    for end in ends:
        if evidence := out_of_memory(end.process, end.rows[0], end.error):
            whose = f"On rank {end.process.rank}: " if finding.details["peers"] or ends[1:] else ""
            finding.kind, finding.fix = "out_of_memory", evidence.fix
            finding.message += f" {whose}{evidence.text}"
            finding.details |= evidence.details
            break
    return finding


def _details(end: _End, peers: list[_End]) -> dict[str, Any]:
    facts = {"step": end.step, "error": end.error, "location": end.location, "signal": end.signal}
    return {"open_spans": [row.name for row in end.rows], **facts, **_peers(peers)}


def _failed_alike(alike: list[_End], others: list[_End]) -> Finding:
    """No one rank is to blame."""
    steps, ranks = {end.step for end in alike}, [end.process.rank for end in alike]
    where = "" if None in steps else f" in {words.numbered('step', map(int, steps))}"  # type: ignore[arg-type]
    message = (
        f"{words.ranks(ranks).capitalize()} failed{where}{alike[0].cause}.{_afterwards(others)}"
    )
    details = _details(alike[0], others) | {"ranks": ranks}
    return Finding("interrupted", message, alike[0].rows[0].seconds, None, None, details)


def _afterwards(peers: list[_End]) -> str:
    raised = [peer for peer in peers if peer.has_own_error]
    stopped = [peer.process.rank for peer in peers if not peer.has_own_error]
    text = ""
    if raised:
        which = words.ranks(peer.process.rank for peer in raised).capitalize()
        example = f", such as rank {raised[0].process.rank}" if raised[1:] else ""
        text += f" {which} failed too{example}{raised[0].cause}."
    if stopped:
        text += (
            f" Then {words.ranks(stopped)} timed out or {'were' if stopped[1:] else 'was'} stopped."
        )
    return text


def _peers(ends: list[_End]) -> dict[str, Any]:
    return {"peers": [{"rank": end.process.rank, "message": end.message} for end in ends]}


def find_interruptions(run: Run) -> Iterator[Finding]:
    attempts, redone = run.attempts, wall_time.redone(run)
    for attempt, processes in attempts.items():
        ranks = [process for process in processes if process.rank is not None]
        groups = [ranks] + [[process] for process in processes if process.rank is None]
        found: list[Finding] = []
        for group in groups:
            ends = list(filter(None, map(_end_of, group)))
            # The parent of spawned ranks only repeats what they have told themselves.
            if ends and not (found and _OF_A_CHILD.match(ends[0].error or "")):
                found += _explain(ends, group)
        if attempt == max(attempts):
            yield from found
            continue
        cause = found[0] if found else Finding("restart", "No rank left a record of why.")
        message = f"The job was restarted after attempt {attempt}. {cause.message}"
        if (lost := redone.get(attempt)) and lost.steps:
            since = {
                "numbers": "",
                "checkpoint": " since its last checkpoint",
                "": ", as no checkpoint was seen",
            }
            message += f" It lost {words.count(lost.steps, 'step')}{since[lost.known_from]}."
        seconds = wall_time.by_category(run)["restart"] / (len(attempts) - 1)
        details = {**cause.details, "attempt": attempt, "steps_redone": lost.steps if lost else 0}
        yield Finding("restart", message, seconds, cause.rank, cause.fix, details)


def _last_wait(process: Process, step: Row) -> str:
    last = max(process.waits_in(step), default=None)
    return f", after {words.duration(last.seconds)} in {last.operation}" if last else ""


def _doing(rows: list[Row]) -> str:
    """The open spans in words, outermost first, without the phases inside a compile."""
    phrases = []
    inside_compile: set[str] = set()
    for row in rows:
        kind, lasted = row.name.partition(" ")[0], words.duration(row.seconds)
        if row.parent in inside_compile or kind == schema.COMPILE:
            inside_compile.add(row.id)
        if kind == schema.STEP:
            phrases.append(f"in step {row.get(schema.STEP_NUMBER)}")
        elif kind == schema.OUTSIDE_STEPS:
            phrases.append("outside a step")
        elif kind == schema.COMPILE:
            step = f", at {row.get(schema.CURRENT_STEP)}" if row.get(schema.CURRENT_STEP) else ""
            phrases.append(f"{lasted} into compiling {row.function}{step}")
        elif row.get(schema.COLLECTIVE):
            phrases.append(f"after {lasted} in {row.get(schema.COLLECTIVE)}")
        elif row.id not in inside_compile:
            phrases.append(f"in {row.name}")
    text = ", ".join(phrases[:6])
    if location := rows[0].get(schema.STALL_LOCATION):
        text += f", last seen at {location}"
    if last := rows[0].get(schema.LAST_COLLECTIVE):
        text += f"; its last collective was {last} (number {rows[0].get(schema.COLLECTIVE_COUNT)})"
    return text
