"""Builds a `Run` from lines of OTLP JSON, whoever wrote them and in whatever order."""

import contextlib
import functools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from torch_otel_exporters import records
from torch_otel_exporters.records import Attributes

from .. import schema
from ..adapters.calls.ranges import is_waiting_collective
from ..importers.source import BadInput
from . import step_reader
from .otlp_wire import (
    OtlpLog,
    OtlpMetric,
    OtlpRequest,
    OtlpSpan,
    decode_attributes,
    decode_requests,
)
from .run import MemoryRecord, Process, Row, RowEvent, Run, Series, Total, Wait, WorkerStart

_KEPT = {schema.STEP, schema.COMPILE, schema.STALE_CODE, schema.GPU_SUMMARY, schema.PROFILE}
_KEPT |= {schema.COMPILE_WAIT, schema.STARTUP, schema.CRASH, schema.FLIGHT_RECORD}
_KEPT |= {schema.CAPTURED_STEP, schema.EXIT, schema.NOT_COMPILED}
_TELL_APART = (schema.RUN_ID, schema.RANK, schema.SERVICE, schema.HOST, schema.PID)
_PER_CALL = {schema.LOOKUP, schema.REGION, schema.PREGRAPH}
_PROFILED = f'"{schema.CATEGORY}"'.encode()
_IN_THE_COURIERS_TIME = {schema.PROCESS_STATE, schema.SAMPLES, schema.MEMORY_READINGS}
_OF_THE_GPU = {schema.GPU_THROTTLED, schema.GPU_ECC_ERRORS, schema.GPU_XIDS, schema.GPU_PROBLEM}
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
) -> Run:
    """Each source is an iterable of export requests, under the name that warnings give it."""
    processes, warnings = _Processes(), []
    for name, lines in sources.items():
        damaged = 0
        for line in lines:
            try:
                for request in decode_requests(line):
                    for process in _add_request(processes, request):
                        process.is_alive |= name in being_written
            except _DAMAGED:
                damaged += 1
        if damaged:
            warnings.append(f"{name}: {damaged} torn or damaged lines were left out")
    if not processes:
        raise BadInput("it holds no OTLP JSON lines")
    for process in processes.values():  # spans arrive in the order of export, not of time
        for rows in (*process.rows.values(), process.stalls, process.gpu_health):
            rows.sort(key=lambda row: row.start)
        process.steps = dict(sorted(process.steps.items()))
        process.spans_seen.clear()
        if not process.is_alive and not process.interrupted:
            process.interrupted = _never_ended(process) or _vanished(process)
    return Run(sorted(processes.values(), key=lambda p: p.rank or 0), warnings, folder)


def _vanished(process: Process) -> list[Row]:
    """A row that stands for the end of a process which was killed with no long work open."""
    if process.states != {records.RUNNING}:
        return []
    time = process.last_seen
    return [Row("", "", "", time, time, {schema.OPEN_SPAN: ""}, [], None)]


def _never_ended(process: Process) -> list[Row]:
    """If the job and its courier were both killed, its unfinished spans, from their last log records."""
    ended = {row.id for row in process.rows[schema.COMPILE]}
    rows = [row for row in process.open_work if row.name and row.id not in ended]
    steps = [process.step_key(row) for row in rows if row.name.startswith(schema.STEP)]
    if steps and all(key in process.steps for key in steps):
        return []
    facts = (
        process.stalls[-1].attributes
        if process.stalls and rows and process.stalls[-1].end > rows[0].start
        else {}
    )
    return [row._replace(end=process.last_seen, attributes=facts | row.attributes) for row in rows]


def _add_request(processes: _Processes, request: OtlpRequest) -> list[Process]:
    named = []
    for group in request.groups:
        resource = decode_attributes(group.resource.attributes)
        named.append(process := processes.of(resource))
        of_rank = functools.partial(processes.of, resource)
        for scope in group.scope_spans:
            for span in scope.spans:
                _add_span(process, span, of_rank)
        for scope in group.scope_metrics:
            for metric in scope.metrics:
                _add_metric(process, metric, of_rank)
        for scope in group.scope_logs:
            for record in scope.log_records:
                _add_log(process, record)
    return named


def _is_new(process: Process, span: OtlpSpan) -> bool:
    """Delivery is at least once. Two spans that only drew the same id differ in their start."""
    key, count = hash((span.span_id, span.name, span.start_time_unix_nano)), len(process.spans_seen)
    process.spans_seen.add(key)
    return len(process.spans_seen) > count


def _add_log(process: Process, record: OtlpLog) -> None:
    attributes, time = decode_attributes(record.attributes), record.time_unix_nano
    if not attributes.keys() & _IN_THE_COURIERS_TIME:
        process.last_seen = max(process.last_seen, time)
    if schema.STEPS_NUMBERS in attributes:
        step_reader.add_list(process, attributes)
    elif (name := attributes.get(schema.OPEN_SPAN)) is not None:
        start = time - round(attributes.get(schema.RUNNING_FOR, 0) * 1e9)
        told = [
            *process.open_work,
            Row(name, record.span_id, "", start, time, attributes, [], None),
        ]
        latest = max(row.end for row in told)
        process.open_work = [row for row in told if row.end == latest]
    elif schema.SAMPLES in attributes:
        thread = int(attributes.get(schema.SAMPLES_OF, schema.MAIN_THREAD))
        process.samples.setdefault(thread, []).append(str(attributes[schema.SAMPLES]))
    elif schema.SAMPLES_PROBLEM in attributes:
        process.sampling_problem = str(attributes[schema.SAMPLES_PROBLEM])
    elif schema.WORKERS in attributes:
        process.worker_starts.add(WorkerStart(time, len(attributes[schema.WORKERS])))
    elif schema.MEMORY_READINGS in attributes:
        room = attributes.get(schema.MEMORY_LIMIT), attributes.get(schema.MEMORY_LEFT)
        readings, kills = attributes[schema.MEMORY_READINGS], attributes.get(schema.MEMORY_KILLS, 0)
        process.memory[time] = MemoryRecord(time, list(map(int, readings)), *room, kills)
    elif schema.PROCESS_STATE in attributes:
        process.states.add(attributes[schema.PROCESS_STATE])
    elif schema.STALL_ACTIVITY in attributes:
        process.stalls.append(Row("", record.span_id, "", time, time, attributes, [], None))
    elif attributes and attributes.keys() <= _OF_THE_GPU:
        process.gpu_health.append(Row("", "", "", time, time, attributes, [], None))


def _row(span: OtlpSpan) -> Row:
    events = [RowEvent(event.name, decode_attributes(event.attributes)) for event in span.events]
    error = span.status.message if span.status and span.status.code in _ERROR_CODES else None
    start, end = span.start_time_unix_nano, span.end_time_unix_nano
    attributes = decode_attributes(span.attributes)
    return Row(span.name, span.span_id, span.parent_span_id, start, end, attributes, events, error)


def _add_span(process: Process, span: OtlpSpan, of_rank: Callable[[Any], Process]) -> None:
    kind = span.name.partition(" ")[0]
    process.last_seen = max(process.last_seen, span.end_time_unix_nano)
    is_profiled = _PROFILED in bytes(span.attributes)
    # A step that comes twice only replaces itself in the table, which saves remembering millions.
    if (kind != schema.STEP or is_profiled) and not _is_new(process, span):
        return
    if is_waiting_collective(kind):
        seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
        process.waits.append(Wait(span.start_time_unix_nano, seconds, kind.partition(":")[2]))
    elif kind == schema.REGION and not is_profiled:
        process.region_spans[span.name.partition(" ")[2]] += 1
    if kind not in _KEPT and span.status is None and not is_profiled:
        return  # most spans end here, with their attributes never decoded
    row = _row(span)
    if schema.RUN_ID in row.attributes:  # an app's provider has these on the spans
        process = of_rank(row.get(schema.RANK))
        process.resource |= {key: row.get(key) for key in schema.ON_SPANS if key in row.attributes}
    if kind == schema.STEP and not is_profiled and not row.get(schema.INTERRUPTED):
        step_reader.add_span(process, row, span.trace_id)
        if row.error is None and schema.GPU_BUSY not in row.attributes:
            return  # a million of these would take gigabytes
    if kind == schema.STEP and not is_profiled and not _is_new(process, span):
        return
    if is_profiled:
        _add_profiled(process, kind, row)
    elif kind in _KEPT:
        process.rows[kind].append(row)
    if row.get(schema.INTERRUPTED):
        process.interrupted.append(row)


def _add_profiled(process: Process, kind: str, row: Row) -> None:
    category = row.get(schema.CATEGORY)
    process.profiled_events[category] += row.get(schema.KINETO_COUNT, 1)
    process.profiled_nanoseconds[category] += row.get(schema.KINETO_TIME, row.end - row.start)
    if schema.KINETO_COUNT in row.attributes:  # a folded span is no single call
        return
    if category == "kernel" and row.get(schema.COLLECTIVE):
        process.waits.append(Wait(row.start, row.seconds, row.get(schema.COLLECTIVE)))
    elif kind in _PER_CALL:
        process.profiled_calls.append(row)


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
