"""First compiles that took long, for a cause that can be removed."""

from collections.abc import Hashable, Iterator

from ... import schema
from .. import summary, words
from ..run import Row, Run
from .common import (
    Finding,
    RankRow,
    finding_about,
    group_rows,
    line_of,
    most_on_one_rank,
    users_line,
)
from .recompiles import names

_LEAST_SECONDS = 3.0
_COMPILE_THE_BODY = (
    "Compile the loop's body, as a function or a module of its own, and leave the loop uncompiled."
)
_COMPILE_EACH = (
    "In place of the whole, compile each `{}`, with `block.forward = torch.compile(block.forward)`. "
    "They then share one graph. Nothing is fused across blocks any more, so compare the step time too."
)
_KEEP_THE_CACHE = "Set TORCHINDUCTOR_CACHE_DIR to a folder that is kept from one start to the next."


def _has_lookup(row: Row, result: str) -> bool:
    """A hit in AOTAutograd's cache makes the lookup in Inductor's needless."""
    caches = ("fx_graph", "aot_autograd") if result == "hit" else ("fx_graph",)
    events = (
        event for event in row.events_named(schema.CACHE) if event.get(schema.CACHE_NAME) in caches
    )
    return any(event.get(schema.CACHE_RESULT) == result for event in events)


def _caches(rows: list[RankRow]) -> str:
    on_one_rank = [row for rank, row in rows if rank == rows[0].rank]
    hits = sum(_has_lookup(row, "hit") for row in on_one_rank)
    misses = sum(_has_lookup(row, "miss") for row in on_one_rank)
    if not (hits or misses):
        return ""
    return f"{words.count(hits, 'compile')} hit Inductor's cache and {misses} missed it"


def _repeated(run: Run) -> Iterator[Finding]:
    first = (
        row
        for _, row in run.rows(schema.COMPILE)
        if row.get(schema.REPEATS) and not row.get(schema.RECOMPILE)
    )
    forward = {row.get(schema.COMPILE_ID): row for row in first}

    def causes(row: Row) -> Iterator[Hashable]:
        """A backward graph repeats what its forward one does."""
        if (of := forward.get(row.get(schema.COMPILE_ID))) and of.function == row.function:
            yield (
                of.get(schema.REPEATED_LOOP),
                of.get(schema.REPEATED_BLOCK),
                of.get(schema.REPEATS),
            )

    for (loop, block, repeats), rows in group_rows(run, schema.COMPILE, causes).items():
        row = rows[0].row
        message = f"{names(rows)} is slow to compile because "
        if loop:
            message += (
                f"the loop at {loop} is unrolled: its body is in the graph about {repeats:,} times"
            )
        else:
            message += f"it holds {repeats} identical `{block}` modules, and each is traced and compiled anew"
        message += f" ({words.count(row.get(schema.OP_COUNT, 0), 'operator')} in all)."
        message += f" {caches}." if (caches := _caches(rows)) else ""
        fix = _COMPILE_EACH.format(block) if block else users_line(loop) and _COMPILE_THE_BODY
        details = {
            "reason": "loop" if loop else "blocks",
            "function": row.function,
            "repeats": repeats,
        }
        yield finding_about(
            run,
            "slow_compile",
            rows,
            message,
            fix,
            location=users_line(loop) or line_of(row),
            **details,
        )


def _cold_cache(run: Run) -> Iterator[Finding]:
    folders = (row.get(schema.TEMPORARY_CACHE) for _, row in run.rows(schema.COMPILE))
    first = [
        RankRow(p.rank, row) for p, row in run.rows(schema.COMPILE) if summary.is_first_compile(row)
    ]
    missed = [found for found in first if _has_lookup(found.row, "miss")]
    if missed and (folder := next(filter(None, folders), None)):
        message = f"Inductor's cache was empty at the start, and lies in {folder}, "
        message += "which a new container or node does not have. "
        message += f"{_caches(first)}. A warm start would save most of this time, which is what Inductor took for "
        message += f"{words.count(most_on_one_rank(missed), 'graph')}."
        yield finding_about(
            run,
            "slow_compile",
            missed,
            message,
            _KEEP_THE_CACHE,
            lambda row: row.get(schema.INDUCTOR_TIME, 0.0),
            reason="cache",
        )


def find_slow_compiles(run: Run) -> Iterator[Finding]:
    return (
        found for found in (*_repeated(run), *_cold_cache(run)) if found.seconds >= _LEAST_SECONDS
    )
