"""Totals that stand for the spans which a trace has no room for."""

from torch_otel_exporters.records import SpanRecord

from ... import schema
from ..._torch.recorder import Fold
from .span import Span

MAX_FOLDS = 16


class Folds:
    """One total for each name, and a last one, called `rest`, for any further names."""

    def __init__(self, rest: str) -> None:
        self._rest = rest
        self._folds: dict[str, Fold] = {}

    def add(
        self, name: str, start: int, end: int, time: int | None = None, number: int = 1
    ) -> None:
        name = name if name in self._folds or len(self._folds) < MAX_FOLDS - 1 else self._rest
        time = end - start if time is None else time
        known = self._folds.get(name) or Fold(name, False, 0, 0, start, end)
        totals = known.number + number, known.time + time
        self._folds[name] = Fold(name, False, *totals, min(known.start, start), max(known.end, end))

    def spans_under(self, parent: Span) -> list[SpanRecord]:
        records = []
        for name, fold in list(self._folds.items())[: max(0, parent.anchor.quota.left)]:
            attributes = {schema.FOLDED_COUNT: fold.number, schema.FOLDED_TIME: fold.time}
            ids = (parent.trace_id, parent.tracer.new_span_id(), parent.span_id)
            name = f"{schema.FOLDED} {name}"
            records.append(SpanRecord(*ids, name, fold.start, fold.end, attributes))
        parent.anchor.quota.spend(len(records))
        return records
