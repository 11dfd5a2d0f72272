"""Functions that were compiled again. A finding names every cause, and its fix covers them all."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator

from torch_otel_exporters.records import Attributes

from ... import schema
from ..._torch import settings
from ...adapters.compile import remedies
from ...adapters.compile.cause import family_of
from ...adapters.compile.remedies import Remedy
from .. import words
from ..run import Row, Run
from .common import Finding, RankRow, finding_about, group_rows, most_on_one_rank, users_line

_SHARED_BY_FUNCTIONS = ("global_state", "backend", "shared_code", "concurrent")
_MOST_CAUSES = 4  # in a message


def _changes(row: Row) -> list[Attributes]:
    """The span itself stands for its one cause in the run folder of an earlier release."""
    return row.events_named(schema.CAUSE_EVENT) or [row.attributes]


def _what_changed(change: Attributes) -> Hashable:
    """The same for an attribute of each layer."""
    variable = family_of(change.get(schema.CAUSE_VARIABLE, ""))
    return change.get(schema.CAUSE_ASPECT), variable, change.get(schema.CAUSE_DIMENSION)


def _links(row: Row) -> Iterator[Hashable]:
    """Recompiles that have one of these in common belong to one finding."""
    first = _changes(row)[0]
    if row.get(schema.CAUSE) != "concurrent":
        yield "function", row.function
    if row.get(schema.CAUSE) in _SHARED_BY_FUNCTIONS:
        yield row.get(schema.CAUSE), row.get(schema.CAUSE_VARIABLE)
    elif first.get(schema.CAUSE_ASPECT) == "object":
        yield "object", first.get(schema.REMEDY_SUBJECT) or row.function
    elif row.get(schema.CALL_SITE) and first.get(schema.CAUSE_OLD):
        # After a graph break, the same change shows again in each function that it is passed to.
        fields = (schema.CAUSE_ASPECT, schema.CAUSE_OLD, schema.CAUSE_NEW)
        yield row.get(schema.CALL_SITE), *map(first.get, fields)


def _is_a_recompile(row: Row) -> bool:
    return bool(row.get(schema.RECOMPILE)) and row.get(schema.OUTCOME) != "failed"


def by_cause(run: Run) -> list[list[RankRow]]:
    """Recompiles, with those that hit the limit, in order of time on each rank."""
    groups: dict[Hashable, frozenset[Hashable]] = {}
    for _, row in run.rows(schema.COMPILE):
        if _is_a_recompile(row):
            linked = frozenset(other for link in _links(row) for other in groups.get(link, [link]))
            groups |= dict.fromkeys(linked, linked)
    found = group_rows(
        run, schema.COMPILE, lambda row: [groups[next(_links(row))]] if _is_a_recompile(row) else []
    )
    return list(found.values())


def names(rows: list[RankRow]) -> str:
    functions = list(dict.fromkeys(found.row.function for found in rows))
    more = f" and {len(functions) - 3} more" if len(functions) > 3 else ""
    return ", ".join(functions[:3]) + more


def _unexpected(rows: list[RankRow]) -> list[RankRow]:
    return [f for f in rows if f.row.get(schema.AFTER_WARMUP) or not f.row.get(schema.EXPECTED)]


def because(rows: list[RankRow]) -> str:
    """Each cause as it first showed, with its line."""
    causes: dict[Hashable, tuple[str, str]] = {}
    for _, row in sorted(rows, key=lambda found: found.row.start):
        for change in _changes(row):
            place, caller = (
                change.get(schema.CAUSE_LOCATION) or row.get(schema.CAUSE_LOCATION),
                row.get(schema.CALL_SITE),
            )
            where = f", at {place}" * bool(place)
            where += f", called from {caller}" * bool(users_line(caller) and not users_line(place))
            causes.setdefault(_what_changed(change), (change.get(schema.CAUSE_DETAIL, ""), where))
    shown = list(dict.fromkeys(causes.values()))
    following = [where for _, where in shown[1:_MOST_CAUSES]] + [""]
    texts = (
        text + where * (where != then)
        for (text, where), then in zip(shown, following, strict=False)
    )
    return "; ".join(texts) + f"; and {len(shown) - _MOST_CAUSES} more causes" * (
        len(shown) > _MOST_CAUSES
    )


def needed_limit(rows: list[RankRow]) -> int:
    """Twice the limit, or a graph for each combination of the cases that the run showed."""
    cases: dict[Hashable, set[str | None]] = collections.defaultdict(set)
    for change in (change for _, row in rows for change in _changes(row)):
        cases[_what_changed(change)] |= {
            change.get(schema.CAUSE_OLD),
            change.get(schema.CAUSE_NEW),
        } - {None}
    limit = max(row.get(schema.LIMIT) or settings.DEFAULT_RECOMPILE_LIMIT for _, row in rows)
    return int(min(max(2 * limit, math.prod(len(each) or 2 for each in cases.values())), 8 * limit))


def remedies_for(rows: list[RankRow]) -> list[Remedy]:
    changes = (change for _, row in rows for change in _changes(row))
    found = list(dict.fromkeys(filter(None, map(remedies.from_attributes, changes))))
    if not hits_limit(rows):
        return found
    # A warm-up would only meet the limit sooner, so the graphs that are needed must be allowed.
    others = [remedy for remedy in found if remedy.name != "warm_up"]
    return others + [remedies.raised_limit(needed_limit(rows))] * (others != found)


def fix_for(rows: list[RankRow]) -> str | None:
    stored = (row.get(schema.FIX) for _, row in rows if not row.events_named(schema.CAUSE_EVENT))
    return remedies.say(remedies_for(rows)) or next(filter(None, stored), None)


def settings_of(found: Iterable[Remedy]) -> dict[str, str]:
    return dict(settings.merged(remedy.setting for remedy in found if remedy.setting))


def hits_limit(rows: list[RankRow]) -> bool:
    return any(found.row.get(schema.OUTCOME) == "limit_reached" for found in rows)


def _is_the_warm_up(row: Row) -> bool:
    """Its only fix is to make it happen before `mark_warm()`, which it did."""
    names = {change.get(schema.REMEDY) for change in _changes(row)}
    return names == {"warm_up"} and not row.get(schema.AFTER_WARMUP)


def find_recompiles(run: Run) -> Iterator[Finding]:
    compiles = run.rows(schema.COMPILE)
    intended = {
        row.id for process, row in compiles if process.has_warmed_up and _is_the_warm_up(row)
    }
    for every in by_cause(run):
        rows = [found for found in _unexpected(every) if found.row.id not in intended]
        if not rows or hits_limit(every) or rows[0].row.get(schema.CAUSE) == "concurrent":
            continue  # the last two have findings of their own
        late = [found for found in rows if found.row.get(schema.AFTER_WARMUP)]
        first = min((found.row for found in rows), key=lambda row: row.start)
        cause, times = first.get(schema.CAUSE), most_on_one_rank(rows)
        message = f"{names(rows)} was recompiled {words.count(times, 'time')} ({cause}) because {because(rows)}"
        message += f"; {most_on_one_rank(late)} after warm-up." if late else "."
        details = {"function": first.function, "cause": cause, "count": times}
        details["settings"] = settings_of(remedies_for(rows))
        yield finding_about(
            run, "recompiles", rows, message, fix_for(rows), needs_floor=not late, **details
        )
