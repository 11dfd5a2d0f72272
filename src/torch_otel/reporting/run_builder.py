"""Builds a `Run` from OTLP JSON and its relatives, whoever wrote them and in whatever order."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from torch_otel_exporters.records import Attributes

from .. import schema
from ..adapters.calls.ranges import is_waiting_collective
from ..importers.source import BadInput
from . import process_reader
from .otlp_wire import OtlpMetric, OtlpRequest, OtlpSpan, decode_attributes, hex_id
from .run import Note, Process, Row, RowEvent, Run, Series, Total, Wait
from .store_formats import decode_requests
from .summary_reader import Summaries

_TELL_APART = (schema.RUN_ID, schema.RANK, schema.SERVICE, schema.HOST, schema.PID)
_PROFILED = f'"{schema.CATEGORY}"'.encode()
_ERROR_CODES = (2, "STATUS_CODE_ERROR")
_DAMAGED = (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, ValueError)


class _Processes(dict[Hashable, Process]):
    """Ranks are kept apart even if they share one `service.instance.id`, as those of a pod may."""

    def of(self, resource: Attributes, rank: Any = None) -> Process:
        """With an app's provider, the rank is on spans and points, and not in the resource."""
        key = resource.get(schema.PROCESS) or resource.get(schema.INSTANCE)
        key = key or tuple(map(resource.get, _TELL_APART))
        rank = resource.get(schema.RANK, rank)
        if key in self and rank is not None and self[key].rank not in (None, rank):
            key = key, rank
        if key not in self:
            self[key] = Process()
        self[key].resource.update(resource if rank is None else {**resource, schema.RANK: rank})
        return self[key]


def run_ids(line: str | bytes) -> set[str]:
    """Those that a line of OTLP JSON names in its resources."""
    with contextlib.suppress(*_DAMAGED):
        groups = (group for request in decode_requests(line) for group in request.groups)
        found = (decode_attributes(group.resource.attributes) for group in groups)
        return {str(resource[schema.RUN_ID]) for resource in found if schema.RUN_ID in resource}
    return set()


def build_run(
    sources: Mapping[str, Iterable[str | bytes]],
    folder: Path | None = None,
    being_written: Container[str] = (),
    read_at: int | None = None,
) -> Run:
    """Each source is an iterable of export requests, under the name that warnings give it.

    `read_at` is when they were taken from a backend, in Unix nanoseconds. By default that is now.
    """
    processes, summarized, warnings = _Processes(), _Processes(), []
    summaries, first_error = Summaries(summarized.of), ""
    for name, lines in sources.items():
        damaged = 0
        for line in lines:
            try:
                for request in decode_requests(line):
                    for process in _add_request(processes, summaries, request):
                        process.is_alive |= name in being_written
            except _DAMAGED as error:
                damaged, first_error = damaged + 1, first_error or f" ({error})"
        if damaged:
            warnings.append(f"{name}: {damaged} torn or damaged lines were left out")
    if not processes:
        raise BadInput(
            f"it holds no OTLP JSON lines, and no traces from Jaeger or Tempo{first_error}"
        )
    summaries.finish(read_at or time.time_ns())
    found = _fullest(list(processes.values()), list(summarized.values()))
    if not summaries or not set(found).isdisjoint(summarized.values()):
        warnings += summaries.warnings()
    for process in found:
        process_reader.finish(process)
    return Run(sorted(found, key=lambda p: p.rank or 0), warnings, folder)


def _fullest(plain: list[Process], summarized: list[Process]) -> list[Process]:
    """A run's summaries say more than its spans in a backend, and less than its run folder."""
    in_folders = {process.resource.get(schema.RUN_ID) for process in plain if process.states}
    summarized = [p for p in summarized if p.resource.get(schema.RUN_ID) not in in_folders]
    replaced = {None, *(p.resource.get(schema.RUN_ID) for p in summarized)} if summarized else ()
    return [p for p in plain if p.resource.get(schema.RUN_ID) not in replaced] + summarized


def _add_request(
    processes: _Processes, summaries: Summaries, request: OtlpRequest
) -> list[Process]:
    named = []
    for group in request.groups:
        resource = decode_attributes(group.resource.attributes)
        named.append(process := processes.of(resource))
        of_rank = functools.partial(processes.of, resource)
        for span in group.spans:
            if span.name == schema.SUMMARY:
                summaries.add_span(decode_attributes(span.attributes))
            else:
                _add_span(process, span, of_rank)
        for scope in group.scope_metrics:
            for metric in scope.metrics:
                _add_metric(process, metric, of_rank)
        for scope in group.scope_logs:
            for record in scope.log_records:
                facts, ids = decode_attributes(record.attributes), (record.span_id, record.trace_id)
                process_reader.add_note(process, Note(record.time_unix_nano, facts, *ids))
    return named


def _row(span: OtlpSpan) -> Row:
    events = [RowEvent(event.name, decode_attributes(event.attributes)) for event in span.events]
    error = span.status.message if span.status and span.status.code in _ERROR_CODES else None
    times = span.start_time_unix_nano, span.end_time_unix_nano
    ids, attributes = (
        (hex_id(span.span_id), hex_id(span.parent_span_id)),
        decode_attributes(span.attributes),
    )
    return Row(span.name, *ids, *times, attributes, events, error, hex_id(span.trace_id))


def _add_span(process: Process, span: OtlpSpan, of_rank: Callable[[Any], Process]) -> None:
    kind, start = span.name.partition(" ")[0], span.start_time_unix_nano
    if kind in (schema.FINDING, schema.RUN):  # these may have been sent long after the job
        return
    process.last_seen = max(process.last_seen, span.end_time_unix_nano)
    is_profiled = _PROFILED in bytes(span.attributes)
    # A step that comes twice only replaces itself in the table, which saves remembering millions.
    if (kind != schema.STEP or is_profiled) and not process_reader.is_new(
        process, span.span_id, span.name, start
    ):
        return
    if kind == schema.REGION and not is_profiled:
        process.region_spans[span.name.partition(" ")[2]] += 1
    if kind not in process_reader.KEPT and span.status is None and not is_profiled:
        if is_waiting_collective(kind):
            seconds = (span.end_time_unix_nano - start) / 1e9
            process.waits.append(Wait(start, seconds, kind.partition(":")[2]))
        return  # most spans end here, with their attributes never decoded
    row = _row(span)
    if schema.RUN_ID in row.attributes:  # an app's provider has these on the spans
        process = of_rank(row.get(schema.RANK))
        process.resource |= {key: row.get(key) for key in schema.ON_SPANS if key in row.attributes}
    process_reader.add_row(process, row)


def _add_metric(process: Process, metric: OtlpMetric, of_rank: Callable[[Any], Process]) -> None:
    data = metric.sum or metric.histogram
    for point in data.data_points if data else ():
        given = decode_attributes(point.attributes)
        process = of_rank(given[schema.RANK]) if schema.RANK in given else process
        process.last_seen = max(process.last_seen, point.time_unix_nano)
        labels = frozenset((key, str(value)) for key, value in given.items())
        series = Series(metric.name, labels, point.start_time_unix_nano)
        total = Total(point.as_int or point.as_double or point.sum or 0, point.count, point.min)
        # A running total only grows, so the largest is the latest, wherever its line is.
        if math.isfinite(total.value) and total.value >= process.totals.get(series, total).value:
            process.totals[series] = total
