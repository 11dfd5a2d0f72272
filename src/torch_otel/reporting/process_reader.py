"""Adds decoded spans and log records to a `Process`, wherever they were stored."""

from torch_otel_exporters import records

from .. import schema
from ..adapters.calls.ranges import is_waiting_collective
from . import step_reader
from .run import MemoryRecord, Note, Process, Row, Wait, WorkerStart

KEPT = {schema.STEP, schema.COMPILE, schema.STALE_CODE, schema.GPU_SUMMARY, schema.PROFILE}
KEPT |= {schema.COMPILE_WAIT, schema.STARTUP, schema.CRASH, schema.FLIGHT_RECORD}
KEPT |= {schema.CAPTURED_STEP, schema.EXIT, schema.NOT_COMPILED}
IN_THE_COURIERS_TIME = {schema.PROCESS_STATE, schema.SAMPLES, schema.MEMORY_READINGS}
_PER_CALL = {schema.LOOKUP, schema.REGION, schema.PREGRAPH}
_OF_THE_GPU = {schema.GPU_THROTTLED, schema.GPU_ECC_ERRORS, schema.GPU_XIDS, schema.GPU_PROBLEM}


def add_row(process: Process, row: Row) -> None:
    kind, is_profiled = row.name.partition(" ")[0], schema.CATEGORY in row.attributes
    if is_waiting_collective(kind):
        process.waits.append(Wait(row.start, row.seconds, kind.partition(":")[2]))
    if kind == schema.STEP and not is_profiled and not row.get(schema.INTERRUPTED):
        step_reader.add_span(process, row)
        if row.error is None and schema.GPU_BUSY not in row.attributes:
            return  # a million of these would take gigabytes
    if kind == schema.STEP and not is_profiled and not is_new(process, row.id, row.name, row.start):
        return
    if is_profiled:
        _add_profiled(process, kind, row)
    elif kind in KEPT:
        process.rows[kind].append(row)
    if row.get(schema.INTERRUPTED):
        process.interrupted.append(row)


def is_new(process: Process, span_id: str, name: str, start: int) -> bool:
    """Delivery is at least once. Two spans that only drew the same id differ in their start."""
    count = len(process.spans_seen)
    process.spans_seen.add(hash((span_id, name, start)))
    return len(process.spans_seen) > count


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


def add_note(process: Process, note: Note) -> None:
    time, attributes = note.time, note.attributes
    if not attributes.keys() & IN_THE_COURIERS_TIME:
        process.last_seen = max(process.last_seen, time)
    if schema.STEPS_NUMBERS in attributes:
        step_reader.add_list(process, attributes)
    elif (name := attributes.get(schema.OPEN_SPAN)) is not None:
        told = [*process.open_work, note.as_row(name, attributes.get(schema.RUNNING_FOR, 0))]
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
    elif schema.WARMED_UP in attributes:
        process.has_warmed_up = True
    elif schema.STUCK_FOR in attributes:
        process.stuck_requests.append(note.as_row())
    elif schema.STALL_ACTIVITY in attributes:
        process.stalls.append(note.as_row())
    elif schema.ROUTES in attributes:
        if is_new(process, "", schema.ROUTES, time):
            keys = zip(attributes[schema.ROUTES], attributes[schema.ROUTE_BUCKETS], strict=True)
            process.routes.update(dict(zip(keys, attributes[schema.ROUTE_COUNTS], strict=True)))
    elif attributes and attributes.keys() <= _OF_THE_GPU:
        process.gpu_health.append(note.as_row())


def finish(process: Process) -> None:
    """Call it once all has been added, which happens in the order of export and not of time."""
    for rows in (
        *process.rows.values(),
        process.stalls,
        process.stuck_requests,
        process.gpu_health,
    ):
        rows.sort(key=lambda row: row.start)
    process.steps = dict(sorted(process.steps.items()))
    process.spans_seen.clear()
    if not process.is_alive and not process.interrupted:
        process.interrupted = _never_ended(process) or _vanished(process)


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
