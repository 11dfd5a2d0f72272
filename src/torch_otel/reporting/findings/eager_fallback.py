"""Code that runs without being compiled, and compiles that failed."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from ... import schema
from .. import summary, words
from ..run import Row, Run
from . import recompiles
from .common import (
    Finding,
    RankRow,
    finding_about,
    group_rows,
    is_in_python_itself,
    most_on_one_rank,
)


def _uncompiled(row: Row) -> Iterator[Hashable]:
    outcome, reason = row.get(schema.OUTCOME), row.get(schema.SKIP_REASON, "")
    gave_up = outcome == "skipped" and ("graph break" in reason or "for good" in reason)
    if (
        gave_up
        or outcome == "failed"
        or (outcome == "limit_reached" and not row.get(schema.RECOMPILE))
    ):
        is_suppressed = bool(row.get(schema.SUPPRESSED))
        # Failures with one cause are one finding, whichever functions they are in.
        error = re.sub(r"0x\w+|\S*/tmp\S*|\d+", "", words.error(row.error))
        yield error if outcome == "failed" else row.function, outcome, is_suppressed


def _at_the_limit(run: Run, rows: list[RankRow], eager: int) -> Finding:
    """The recompiles that used up the limit are part of this finding."""
    row = next(found.row for found in rows if recompiles.hits_limit([found]))
    before = [found for found in rows if not recompiles.hits_limit([found])]
    limit = f" of {row.get(schema.LIMIT)}" if row.get(schema.LIMIT) else ""
    cause, count = row.get(schema.CAUSE), most_on_one_rank(before) if before else 0
    message = f"{row.function} hit the recompile limit{limit}"
    message += f" after {words.count(count, 'recompile')}" if count else ""
    message += f" ({cause}) because {recompiles.because(rows)}" if cause else ""
    if row.error is not None:
        message += ". With fullgraph=True that is an error, which the call raised."
    elif eager:
        message += f", and {words.count(eager, 'later call')} ran eagerly."
    else:
        message += "; calls that match no entry run eagerly."
    if elsewhere := row.get(schema.LIMIT_ELSEWHERE):
        message += f" The limit of {elsewhere} was set in another thread, and holds only there."
    fix = recompiles.fix_for(rows)
    details: dict[str, Any] = {
        "function": row.function,
        "outcome": "limit_reached",
        "eager_calls": eager,
        "settings": recompiles.settings_of(recompiles.remedies_for(rows)),
    }
    return finding_about(
        run, "eager_fallback", rows, message, fix, **details, cause=cause, count=count
    )


def find_eager_fallbacks(run: Run) -> Iterator[Finding]:
    unexplained = {name: found.eager_calls for name, found in summary.functions(run).items()}

    def eager_calls(rows: list[RankRow]) -> int:
        return sum(unexplained.pop(found.row.function, 0) for found in rows)

    for rows in filter(recompiles.hits_limit, recompiles.by_cause(run)):
        if rows[0].row.get(schema.CAUSE) == "concurrent":
            continue  # it is told together with the waits
        finding = _at_the_limit(run, rows, eager_calls(rows))
        # Other torch.compile wrappers of the same code fall back too, and nothing names them.
        if unnamed := unexplained.pop(schema.UNKNOWN_FUNCTION, 0):
            finding.message += f" So did {words.count(unnamed, 'call')} whose function is unknown."
        yield finding
    for (_, outcome, suppressed), rows in group_rows(run, schema.COMPILE, _uncompiled).items():
        name = recompiles.names(rows)
        row, eager = rows[0].row, eager_calls(rows)
        kind, fix = "eager_fallback", None
        error, reason = words.error(row.error), row.get(schema.SKIP_REASON, "")
        if outcome == "limit_reached":
            yield _at_the_limit(run, rows, eager)
            continue
        if outcome == "skipped":
            if "no tensor" in reason and (not eager or is_in_python_itself(row)):
                continue  # it never had anything to compile
            message = f"{name} runs eagerly: {reason}."
            fix = row.get(schema.FIX) if "for good" in reason else None
        elif suppressed:
            message = f"{name} failed to compile, and runs eagerly because errors are suppressed ({error})."
            fix = "Set torch._dynamo.config.suppress_errors = False to see the whole error."
        else:
            kind, message = "compile_failed", f"{name} failed to compile ({error})."
            fix = _fix_for_failure(row)
        message += f" {words.count(eager, 'later call')} ran eagerly." if eager else ""
        details = {"function": row.function, "outcome": outcome, "eager_calls": eager or None}
        yield finding_about(run, kind, rows, message, fix, **details)
    for name, eager in unexplained.items():
        if eager:
            message = f"{words.count(eager, 'call')} ran eagerly for want of an entry"
            message += "" if name == schema.UNKNOWN_FUNCTION else f" for {name}"
            message += ": a limit was reached earlier, or the stance is eager_on_recompile."
            yield Finding("eager_fallback", message, details={"eager_calls": eager})


def _fix_for_failure(row: Row) -> str | None:
    if row.get(schema.ERROR_TYPE) in ("KeyboardInterrupt", "SystemExit"):
        return None
    if row.get(schema.INDUCTOR_TIME):
        return 'Try backend="aot_eager" to see whether Inductor is at fault.'
    return "Call it with the same input without torch.compile, to see whether it fails there too."
