"""What is known about why one compile happened, and the attributes that say it."""

import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ... import schema
from ..._torch import guard_text
from ..._torch.guard_tree import MISSING, LeafFailure
from ..._torch.traced_graph import TracedGraph
from . import remedies, usage
from .cause import Aspect, Cause, Role
from .cause_text import describe
from .guard_causes import closest_cause
from .remedies import Remedy
from .root_causes import Comparison

MAX_CAUSES, _IN_THE_DETAIL = 12, 5
Attributes = dict[str, Any]


class Explanation:
    """The causes of a recompile, the leading one first. They get finer as the compile goes on."""

    def __init__(
        self,
        reasons: Sequence[str],
        shown: Callable[[Cause], Cause],
        failures: Mapping[str, Sequence[LeafFailure]],
        comparison: Comparison | None,
    ) -> None:
        """A log has only `reasons`; a live job also has the failed guards and the frame.

        `shown` takes out of a cause whatever may not be exported.
        """
        self._shown, self._comparison = shown, comparison
        self._limit = self._limit_elsewhere = 0
        named, others = closest_cause(
            reasons, failures, comparison.lookup if comparison else lambda _: MISSING
        )
        self.causes = [named._replace(source=guard_text.full_source(named.source))]
        if comparison:
            self.causes = comparison.root_causes(named, failures.get(named.entry or ""))
        self.others = list(map(shown, others))

    def add_usage(self, graph: TracedGraph) -> None:
        if comparison := self._comparison:
            causes = [c for c in self.causes if not usage.is_only_an_effect(c, self.causes, graph)]
            causes[:MAX_CAUSES] = (
                usage.with_usage(cause, graph, comparison.lookup(cause.source), comparison.earlier)
                for cause in causes[:MAX_CAUSES]
            )
            self.causes = causes or self.causes

    def at_the_limit(self, earlier: Sequence[Cause], limit: int, limit_elsewhere: int) -> None:
        """Nothing is traced there, so what an earlier graph showed of the same variable is used."""
        self._limit, self._limit_elsewhere = limit, limit_elsewhere
        known = {(cause.aspect, cause.source): cause for cause in earlier}
        for at, cause in enumerate(self.causes):
            if old := known.get((cause.aspect, cause.source)):
                self.causes[at] = cause._replace(place=old.place, evidence=old.evidence)

    def release(self) -> None:
        """Let go of the frame's variables."""
        self._comparison = None

    def _remedies(self, cause: Cause) -> list[Remedy]:
        # A number's form is chosen for this call's dtypes, and may change a call with others.
        if any(other.aspect is Aspect.DTYPE for other in (*self.causes, *self.others)):
            cause = cause.knowing(dtype_argument=None, keeps_results=False)
        found = list(filter(None, [remedies.remedy_for(cause)]))
        if self._limit_elsewhere:
            return [remedies.raised_limit(self._limit_elsewhere)]
        return remedies.at_the_limit(found, self._limit) if self._limit else found

    def events(self) -> list[Attributes]:
        """The fields of each cause, and of its remedy."""
        found = []
        for cause in map(self._shown, self.causes[:MAX_CAUSES]):
            has_dimension = cause.aspect in (Aspect.SIZE, Aspect.STRIDE)
            fields = {
                schema.CAUSE_ASPECT: cause.aspect.name.lower(),
                schema.CAUSE_ROLE: cause.role.name.lower(),
                schema.CAUSE_VARIABLE: cause.variable,
                schema.CAUSE_DIMENSION: cause.dimension if has_dimension else None,
                schema.CAUSE_OLD: cause.old,
                schema.CAUSE_NEW: cause.new,
                schema.CAUSE_DETAIL: describe(cause),
                schema.CAUSE_LOCATION: cause.place and f"{cause.place.file}:{cause.place.line}",
            }
            found.append(fields | remedies.as_attributes(next(iter(self._remedies(cause)), None)))
        return found

    def attributes(self) -> Attributes:
        shown = list(map(self._shown, self.causes[:MAX_CAUSES]))
        first, place = shown[0], shown[0].place
        more = len(self.causes) - _IN_THE_DETAIL
        detail = "; ".join(dict.fromkeys(map(describe, shown[:_IN_THE_DETAIL])))
        is_expected = any(map(_is_train_or_eval, self.causes)) and all(
            _is_train_or_eval(cause) or cause.aspect is Aspect.REQUIRES_GRAD
            for cause in self.causes
        )
        return {
            schema.RECOMPILE: True,
            schema.CAUSE: first.kind,
            schema.CAUSE_DETAIL: f"{detail}; and {more} more" if more > 0 else detail,
            schema.CAUSE_VARIABLE: first.variable,
            schema.CAUSE_ENTRY: None if first.entry == "None" else first.entry,
            schema.CAUSE_LOCATION: place and f"{place.file}:{place.line}",
            schema.CAUSE_SOURCE: place and (place.source or self._text_at(*place[:2])),
            schema.FIX: remedies.say(remedy for cause in shown for remedy in self._remedies(cause)),
            schema.EXPECTED: is_expected or None,
        }

    def _text_at(self, file: str, line: int) -> str | None:
        if self.causes[0].role is Role.UNKNOWN:
            return None  # An imported log has no roles, and is about another machine's files.
        return linecache.getline(file, line).strip() or None


def _is_train_or_eval(cause: Cause) -> bool:
    """`training` is the flag of torch's own `Module`."""
    if cause.aspect is Aspect.MODE:
        return cause.variable == "grad_mode" and "torch.enable_grad" in (cause.old, cause.new)
    return cause.kind == "value" and cause.path[-1:] == (".training",)
