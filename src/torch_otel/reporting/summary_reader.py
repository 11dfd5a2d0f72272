"""Fills processes from their summaries, and says what is missing from those."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch_otel_exporters.records import Attributes

from ..importers.source import BadInput
from . import process_reader, step_reader, summary_format, words
from .run import Process, Series
from .summary_format import Summary

# A summary may wait in a Collector's batch, and a store may take a while to show it.
_ALIVE_FOR = int((summary_format.LONGEST_INTERVAL + 60) * 1e9)


def add_summary(process: Process, summary: Summary) -> None:
    """All of it but the totals."""
    for row in summary.spans:
        process_reader.add_row(process, row)
    for note in summary.notes:
        process_reader.add_note(process, note)
    for lists in summary.step_lists:
        step_reader.add_list(process, summary_format.unpack_steps(lists))
    for thread, packed in summary.samples.items():
        process.samples.setdefault(thread, []).append(packed)
    process.last_seen = max(process.last_seen, summary.last_seen)


def add_totals(process: Process, totals: bytes, since: int) -> None:
    for metric, labels, total in summary_format.decode_totals(totals) if totals else ():
        series = Series(metric, frozenset(labels.items()), since)
        if total.value >= process.totals.get(series, total).value:
            process.totals[series] = total


@dataclass
class _Writer:
    """What has been read of the summaries that one courier wrote about one process."""

    process: Process
    numbers: set[int] = field(default_factory=set)
    resource: Attributes = field(default_factory=dict)  # of the latest
    sent_at: int = 0
    is_over: bool = False
    totals: tuple[int, bytes, int] = -1, b"", 0  # the latest, with their summary's number


class Summaries:
    """Takes the spans of summaries in any order, and any number of times."""

    def __init__(self, process_of: Callable[[Attributes], Process]) -> None:
        self._process_of = process_of
        self._writers: dict[str, _Writer] = {}
        self._parts: dict[tuple[str, int], dict[int, str]] = collections.defaultdict(dict)
        self._damaged, self._slow_steps_left_out = 0, 0

    def __bool__(self) -> bool:
        return bool(self._writers)

    def add_span(self, attributes: Attributes) -> None:
        try:
            (name, number, part, parts), text = summary_format.from_attributes(attributes)
            if name in self._writers and number in self._writers[name].numbers:
                return
            found = self._parts[name, number]
            found[part] = text
            if len(found) == parts:
                del self._parts[name, number]
                whole = "".join(found[index] for index in range(parts))
                self._add(name, number, summary_format.unpack(whole))
        except (*summary_format.DAMAGED, AttributeError):
            self._damaged += 1

    def _add(self, name: str, number: int, summary: Summary) -> None:
        if summary.version > summary_format.VERSION:
            raise BadInput("it was written by a newer torch-otel; upgrade to read it")
        if name not in self._writers:
            self._writers[name] = _Writer(self._process_of(summary.resource))
        writer = self._writers[name]
        if summary.sent_at >= writer.sent_at:
            writer.sent_at, writer.resource = summary.sent_at, summary.resource
            writer.process.resource.update(summary.resource)
        if summary.totals and number > writer.totals[0]:
            writer.totals = number, summary.totals, summary.totals_since
        writer.numbers.add(number)
        writer.is_over |= summary.is_last
        self._slow_steps_left_out += summary.slow_steps_left_out
        add_summary(writer.process, summary)

    def finish(self, read_at: int) -> None:
        """`read_at` is when they were taken from their store, in Unix nanoseconds."""
        for writer in sorted(self._writers.values(), key=lambda writer: writer.sent_at):
            try:
                add_totals(writer.process, *writer.totals[1:])
            except summary_format.DAMAGED:
                self._damaged += 1
            writer.process.resource.update(writer.resource)
            writer.process.is_alive = not writer.is_over and read_at - writer.sent_at < _ALIVE_FOR

    def warnings(self) -> Iterator[str]:
        writers = self._writers.values()
        lost = {id(w): max(w.numbers) + 1 - len(w.numbers) for w in writers}
        if count := sum(lost.values()):
            ranks = [w.process.rank for w in writers if lost[id(w)] and w.process.rank is not None]
            whose = f" of {words.ranks(ranks)}" if ranks else ""
            yield f"it has only part of the run: it lacks {count:,} of the summaries{whose}"
        if damaged := self._damaged + len(self._parts):
            yield (
                f"{damaged:,} of its summaries are damaged or cut, as when a Collector or the store "
                "allows fewer than 2,000 characters in an attribute"
            )
        if len({writer.process for writer in writers}) < len(writers):
            yield "an export process was restarted, so up to a minute of steps and compiles is missing"
        if self._slow_steps_left_out:
            steps = words.count(self._slow_steps_left_out, "slow step")
            yield f"its summaries had no room for {steps}, so their cost and the 95th percentile may be too low"
