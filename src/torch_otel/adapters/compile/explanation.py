"""What is known about why one compile happened, and the attributes that say it."""

import inspect
import linecache
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ... import schema
from ..._torch.frames import FrameInfo
from ..._torch.guard_text import Place
from ..._torch.guard_tree import LeafFailure
from ..._torch.traced_graph import TracedGraph
from . import advice, causes, precision, root_causes, usage
from .causes import Cause
from .root_causes import Comparison

MAX_CAUSES = 5


class Explanation:
    """The causes of a recompile, the leading one first. They get finer as the compile goes on."""

    def __init__(
        self,
        reasons: Sequence[str],
        shown: Callable[[Cause], Cause],
        capture_values: bool,
        failures: Mapping[str, Sequence[LeafFailure]] | None = None,
        comparison: Comparison | None = None,
    ) -> None:
        """A log has only `reasons`; a live job also has the failed guards and the frame.

        `shown` takes out of a cause whatever may not be exported.
        """
        self._shown = shown
        self._capture_values, self._comparison = capture_values, comparison
        lookup = comparison.lookup if comparison else lambda _: causes.UNKNOWN
        named, others = causes.closest_cause(reasons, failures, lookup)
        self.causes = [named]
        if comparison:
            self.causes = comparison.root_causes(named, (failures or {}).get(named.entry or ""))
        self.others = [self._shown(cause) for cause in others]

    def add_usage(self, graph: TracedGraph) -> None:
        if comparison := self._comparison:
            self.causes[:MAX_CAUSES] = (
                _with_usage(cause, graph, comparison.lookup(cause.source))
                for cause in self.causes[:MAX_CAUSES]
            )

    def at_the_limit(self, earlier: Sequence[Cause]) -> None:
        """Nothing is traced there, so what an earlier graph showed of the same variable is used."""
        for at, cause in enumerate(self.causes):
            same = (old for old in earlier if (old.kind, old.source) == (cause.kind, cause.source))
            if old := next(same, None):
                cause = cause._replace(place=old.place, fields={**old.fields, **cause.fields})
                cause = cause.knowing(old.facts - {"zero or one"})
            self.causes[at] = cause.knowing({"at the limit"})

    def release(self) -> None:
        """Let go of the frame's variables."""
        self._comparison = None

    def _safe_to_advise(self, shown: list[Cause]) -> list[Cause]:
        """A number's form is chosen for this call's dtypes, and may change a call with others."""
        if all(cause.kind != "dtype" for cause in (*self.causes, *self.others)):
            return shown
        return [
            cause._replace(
                facts=cause.facts - {"exact as a float", "fits its tensor"},
                fields={name: text for name, text in cause.fields.items() if name != "dtype"},
            )
            for cause in shown
        ]

    def attributes(self, frame: FrameInfo | None) -> dict[str, Any]:
        shown = [self._shown(cause) for cause in self.causes[:MAX_CAUSES]]
        first, more = shown[0], len(self.causes) - len(shown)
        place = first.place
        if place and frame and frame.circumstances:
            place = _full_place(place, frame)
        detail = "; ".join(dict.fromkeys(cause.detail for cause in shown))
        return {
            schema.RECOMPILE: True,
            schema.CAUSE: first.kind,
            schema.CAUSE_DETAIL: f"{detail}; and {more} more" if more else detail,
            schema.CAUSE_VARIABLE: first.variable,
            schema.CAUSE_ENTRY: None if first.entry == "None" else first.entry,
            schema.CAUSE_LOCATION: place and f"{place.file}:{place.line}",
            schema.CAUSE_SOURCE: place and place.source,
            schema.FIX: advice.fix_for(self._safe_to_advise(shown), self._capture_values),
            schema.EXPECTED: (
                any("train or eval" in cause.facts for cause in shown)
                and all(cause.facts & {"train or eval", "requires_grad"} for cause in self.causes)
            )
            or None,
        }


def _with_usage(cause: Cause, graph: TracedGraph, value: Any) -> Cause:
    """Add what the new graph shows: the line that reads the variable, and what is done with it."""
    if not cause.source:
        return cause
    facts, fields = set(), {}
    read_at, place = graph.first_read(cause.source), cause.place
    if read_at and "symbolic" not in cause.facts:
        place = Place(*read_at, None)
    if cause.kind in ("shape", "dtype", "requires_grad", "type") and graph.leaves_unchanged(
        cause.source
    ):
        facts.add("unchanged")
    if "size" in cause.facts and cause.kind == "shape":
        is_pinned, pinned_at = graph.pins_size(cause.source, int(cause.fields["dimension"]))
        facts, place = facts | {"pinned"} if is_pinned else facts, pinned_at or place
        if is_pinned:
            cause = cause._replace(detail=f"{cause.detail} (the code needs it as a constant)")
        if operator := pinned_at and graph.custom_operator_with_int(*pinned_at[:2]):
            cause = cause.knowing((), operator=operator)
    if (
        cause.kind in ("value", "container")
        or "pinned" in facts | cause.facts
        or cause.facts & {"first use", "number"}
    ):
        name = re.findall(r"\w+", root_causes.INDEX.sub("", cause.variable or "") or "_")[-1]
        use = usage.find_use(name, value, graph)
        if cause.kind != "shape" or use.kind == "loop":
            facts.add(use.kind)
            fields = {"expression": use.expression} if use.expression else {}
        if "number" in cause.facts and type(value) in (int, float):
            if precision.is_exact_as_a_float(value, use.operations):
                facts.add("exact as a float")
            if (dtype := _dtype_argument(value, cause.fields.get("old", "0"), use)) is not None:
                fields["dtype"] = dtype
        if use.kind in usage.SHOWN_AT_THEIR_LINE:
            place = Place(use.file, use.line, None)
            facts |= set() if "-packages/" in use.file else {"own line"}
    if "overwritten" in cause.facts and precision.fits_its_tensor(
        value, cause.fields["held_as"], graph.input_dtypes()
    ):
        facts.add("fits its tensor")
    return cause._replace(place=place).knowing(facts, **fields)


def _dtype_argument(value: float, old: str, use: usage.Use) -> str | None:
    if not old.lstrip("-").isdecimal() and abs(value) < 2**53:
        value = float(value)  # the tensor must hold its earlier value too
    if use.kind == "counter":  # it meets no tensor
        return "" if isinstance(value, int) else ", dtype=torch.float64"
    return precision.dtype_argument(value, use.operations, use.is_direct)


def _full_place(place: Place, frame: FrameInfo | None) -> Place:
    """With the whole path, which torch shortens in its texts, and with the line's text."""
    files = (vars(m).get("__file__") for m in list(sys.modules.values()) if inspect.ismodule(m))
    file = place.file
    if frame and frame.file and frame.file.endswith(file):
        file = frame.file
    elif not file.startswith(("/", "<")):
        file = next((f for f in files if isinstance(f, str) and f.endswith(file)), file)
    return Place(file, place.line, linecache.getline(file, place.line).strip() or place.source)
