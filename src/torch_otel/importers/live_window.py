"""The process that turns a live window's files into spans, which it prints as journal frames."""

import bisect
import collections
import contextlib
import gc
import os
import pickle
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_otel_exporters.journal import Kind, encode_frame
from torch_otel_exporters.records import SpanRecord

from .. import schema
from ..adapters.profile.job import JOB_FILE, TRACE_FILE, UNSAMPLED, WindowJob
from .kineto import kineto_reader
from .kineto.kineto_reader import WORK, KinetoEvent, Trace
from .kineto.kineto_tree import LOOKUP
from .kineto.mapper import Group, KinetoMapper, Placement, new_root
from .source import BadInput, Source

_SPANS_PER_FRAME = 200
# Kineto's clock and ours can differ by this much, so an event is placed by a moment inside it.
_CLOCK_SLACK = 5000
_LOOKUP_TO_DYNAMO = 10**8


class Placements:
    """Which span was open on each thread at each moment."""

    def __init__(self, job: WindowJob, base: int) -> None:
        self._owner = job.thread
        self._outside = new_root(schema.PROFILE, {}, job.max_spans)
        self._times: dict[int, list[int]] = collections.defaultdict(list)
        self._places: dict[int, list[Placement]] = collections.defaultdict(list)
        groups = {t: Group(t, room, None, job.steps.get(t, 0)) for t, room in job.quotas.items()}
        places = {(0, 0): self._outside, (0, UNSAMPLED): Placement(None)}
        for thread, time, trace_id, span_id in sorted(job.notes, key=lambda note: note.time):
            if (trace_id, span_id) not in places:
                # A trace with no room left cannot even take one fold for each category.
                has_room = groups[trace_id].room >= 16
                places[trace_id, span_id] = (
                    Placement(groups[trace_id], span_id) if has_room else self._outside
                )
            self._times[thread].append(time - base)
            self._places[thread].append(places[trace_id, span_id])

    def place_of(self, event: KinetoEvent) -> Placement:
        # Autograd's and gloo's own threads, and the GPU, work for the thread that is profiling.
        is_known = event.thread[1] in self._times and event.role < WORK
        thread = event.thread[1] if is_known else self._owner
        moment = event.start + min(_CLOCK_SLACK, (event.end - event.start) // 2)
        index = bisect.bisect_right(self._times.get(thread, ()), moment) - 1
        places = self._places.get(thread)
        return places[max(index, 0)] if places else self._outside


def _add_other_threads(trace: Trace, operators: bytes) -> None:
    """The tap's record of threads that Kineto did not follow; see native/window.h."""
    followed = {
        event.thread[1] for event in trace.events if event.category in ("cpu_op", "user_annotation")
    }
    pids = {event.thread[1]: event.thread[0] for event in trace.events if event.role < WORK}
    for line in operators.split(b"\0")[:-1]:
        *numbers, name = line.split(b" ", 4)
        thread, start, end, is_range = map(int, numbers)
        if thread not in followed:
            category = "user_annotation" if is_range else "cpu_op"
            text, place = name.decode("utf-8", "replace"), (pids.get(thread), thread)
            trace.events.append(
                KinetoEvent(text, category, place, start - trace.base, end - trace.base)
            )


def _settle_lookups(mapper: KinetoMapper, trace: Trace, job: WindowJob) -> set[int]:
    """Finish what the file cannot tell. Returns the `id()` of each lookup to leave out."""
    visits: dict[int, list[tuple[int, str | None]]] = collections.defaultdict(list)
    for thread, time, result in job.visits:
        visits[thread].append((time - trace.base, result))
    lookups: dict[Any, list[KinetoEvent]] = collections.defaultdict(list)
    for event in trace.events:
        if event.name == LOOKUP:
            lookups[event.thread[1]].append(event)
    unwanted = set()
    for thread, own in lookups.items():
        starts = [lookup.start for lookup in own]
        results: dict[int, str | None] = {}
        for time, result in visits[thread]:
            index = bisect.bisect_right(starts, time) - 1
            if index >= 0 and time - own[index].end < _LOOKUP_TO_DYNAMO:
                results[index] = results.get(index) or result
        for index, lookup in enumerate(own):
            if mapper.lookups[id(lookup)][0] != "hit":
                result = results.get(index, "eager")
                mapper.lookups[id(lookup)] = (result, None)
                if result in (None, "reported"):
                    unwanted.add(id(lookup))
    return unwanted


def convert(folder: Path) -> Iterator[list[SpanRecord]]:
    job: WindowJob = pickle.loads((folder / JOB_FILE).read_bytes())
    try:
        trace = kineto_reader.read(Source(folder / TRACE_FILE))
    except kineto_reader.EmptyTrace:
        trace = Trace()  # the profiling thread itself ran no operator
    _add_other_threads(trace, job.operators)
    mapper = KinetoMapper(trace, job.regions, job.capture_values, job.lines)
    unwanted = _settle_lookups(mapper, trace, job)
    own_names = job.repeated_names
    trace.events = [
        event
        for event in trace.events
        if id(event) not in unwanted
        and not (event.name in own_names and event.category == "cpu_op")
    ]
    return mapper.traces(Placements(job, trace.base).place_of)


def main() -> None:
    folder = Path(sys.argv[1])
    gc.disable()
    try:
        for spans in convert(folder):
            plain = [span.pack() for span in spans]
            # The last, empty frame marks the end of the trace.
            for first in range(0, len(plain) + _SPANS_PER_FRAME, _SPANS_PER_FRAME):
                sys.stdout.buffer.write(
                    encode_frame(Kind.SPANS, plain[first : first + _SPANS_PER_FRAME], 0)
                )
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        pass  # the job has ended
    except (BadInput, OSError) as error:
        sys.exit(f"torch-otel: a profile window was lost: {error}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.parent.rmdir()
    os._exit(0)
