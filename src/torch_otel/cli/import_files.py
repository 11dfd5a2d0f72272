"""`torch-otel import`: turn Kineto traces, TORCH_TRACE logs and flight recorder dumps into spans."""

import argparse
import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torch_otel_exporters import folders, settings
from torch_otel_exporters.courier.writer import Writer
from torch_otel_exporters.folders import new_run_id
from torch_otel_exporters.records import TRACES, Attributes, SpanRecord
from torch_otel_exporters.values import clean_attributes

from .. import schema
from ..core.output.options import DEFAULT_FOLDER, Options
from ..importers import flight_recorder
from ..importers.archives import TooLarge, unpack
from ..importers.kineto import kineto_reader
from ..importers.kineto.mapper import KinetoMapper, places_by_step
from ..importers.source import FLIGHT_RECORD, KINETO, BadInput, Source
from ..importers.torch_trace import log_reader
from ..reporting import words
from ..safety import printable
from .common import PATIENCE, complain, configure

_SPOOL_AHEAD = 32 << 20  # bytes that may wait for the endpoint before reading pauses
_SAME_JOB = 60 * 10**9  # files that end within this many nanoseconds are taken for one job


class Importer:
    """Converts one file after another, and hands the spans to a writer for writing or sending."""

    def __init__(self, writer: Writer, options: Options, resource: Attributes, shift: bool) -> None:
        self.spans = 0
        self._writer, self._options, self._resource = writer, options, resource
        self._shift, self._last_end = shift, 0
        self._offset = 0
        self._endpoint_keeps_up = True

    def add(self, source: Source) -> None:
        options = self._options
        if source.kind == KINETO:
            trace = kineto_reader.read(source)
            facts = {
                schema.RANK: trace.rank,
                schema.WORLD_SIZE: trace.world_size,
                schema.GPU_MODEL: trace.gpu_model,
            }
            trace.base += self._offset_for(trace.base + max(event.end for event in trace.events))
            mapper = KinetoMapper(trace, capture_values=options.capture_values)
            place_of = places_by_step(trace.events, options.max_spans or sys.maxsize)
            self._put(source, facts, mapper.traces(place_of))
        elif source.kind == FLIGHT_RECORD:
            self._put_whole(source, *flight_recorder.read(source))
        else:
            from ..importers.torch_trace.replay import log_to_spans

            limits = options.max_spans, options.capture_values, options.capture_text
            logs = [(log.rank, log_to_spans(log, *limits)) for log in log_reader.read(source)]
            if not any(spans for _, spans in logs):
                raise BadInput(log_reader.NO_COMPILES)
            for rank, spans in logs:
                self._put_whole(source, {schema.RANK: rank}, spans)

    def _put_whole(self, source: Source, facts: Attributes, spans: list[SpanRecord]) -> None:
        if spans:
            offset = self._offset_for(max(span.end for span in spans))
            self._put(source, facts, [[_shifted(span, offset) for span in spans]])

    def _put(self, source: Source, facts: Attributes, traces: Iterable[list[SpanRecord]]) -> None:
        own = {schema.INSTANCE: os.urandom(8).hex(), schema.IMPORTED_FROM: source.path.name}
        resource = clean_attributes({**self._resource, **facts, **own})
        for spans in traces:
            self._writer.put_spans(resource, spans)
            self.spans += len(spans)
            # Reading waits for a healthy endpoint. For a dead one, the spool takes everything.
            if self._endpoint_keeps_up:
                self._endpoint_keeps_up = self._writer.wait(PATIENCE, _SPOOL_AHEAD)

    def _offset_for(self, end: int) -> int:
        """How far `--shift-to-now` moves a file. One job's files move equally, to stay aligned."""
        if self._shift and abs(end - self._last_end) > _SAME_JOB:
            self._last_end, self._offset = end, time.time_ns() - end
        return self._offset

    def finish(self) -> bool:
        if self._endpoint_keeps_up:
            self._writer.wait(PATIENCE)
        return self._writer.close() and not self._writer.losses


def _shifted(span: SpanRecord, offset: int) -> SpanRecord:
    events = [event._replace(time=event.time + offset) for event in span.events]
    return span._replace(start=span.start + offset, end=span.end + offset, events=events)


def _files(paths: list[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        inside = sorted(p for p in path.rglob("*") if p.is_file() and not p.name.startswith("."))
        files += inside or [path]
    return list(dict.fromkeys(files))


@contextlib.contextmanager
def _progress_bar(
    files: list[Path],
) -> Iterator[tuple[Callable[[int], object], Callable[[str], object]]]:
    """Gives a way to advance the bar, and a way to print a line above it."""
    if not sys.stderr.isatty():
        yield lambda _: None, complain
        return
    from tqdm import tqdm

    size = sum(file.stat().st_size for file in files if file.is_file())
    with tqdm(total=size, unit="B", unit_scale=True, desc="importing", leave=False) as bar:
        yield bar.update, lambda line: bar.write(f"torch-otel: {printable(line)}", sys.stderr)


def _import(
    importer: Importer, file: Path, advance: Callable[[int], object], warn: Callable[[str], object]
) -> Iterator[bool]:
    """Whether each of the files in this one was imported."""
    count = 0
    try:
        if file.is_dir():
            raise BadInput("it is a folder with no files in it")
        for member in unpack(file, advance):
            count += 1
            gc.collect(0)  # what the file before left behind
            try:
                importer.add(Source(member))
            except TooLarge:
                raise
            except BadInput as error:
                warn(f"{member.name}: {error}")
                yield False
            else:
                for warning in member.warnings:
                    warn(f"{member.name}: warning: {warning}")
                yield True
        if not count:
            raise BadInput("it is an archive with no files in it")
    except BadInput as error:
        warn(f"{file}: {error}")
        yield False


def main(arguments: argparse.Namespace) -> int:
    options, endpoints, environment = configure(arguments)
    endpoints = {TRACES: endpoints[TRACES]} if TRACES in endpoints else {}
    run_id = options.run_id or new_run_id()
    parent = options.output_dir or (None if endpoints else os.path.abspath(DEFAULT_FOLDER))
    folder = parent and os.path.join(parent, folders.folder_name(run_id))
    spool = folders.new_spool_folder(options.spool_dir, run_id)
    writer = Writer(settings.CourierConfig(endpoints, folder, spool, sys.maxsize, sys.maxsize))
    resource = environment.resource(options.service_name, "torch-otel-import")
    resource[schema.RUN_ID] = run_id
    importer = Importer(writer, options, resource, arguments.shift_to_now)
    files, results = _files(arguments.paths), list[bool]()
    gc.disable()  # the collector would walk millions of live objects again and again
    with _progress_bar(files) as (advance, warn):
        for file in files:
            results += _import(importer, file, advance, warn)
    imported = sum(results)
    delivered = importer.finish()
    if imported:
        places = [folder] if folder else []
        places += [endpoint.address for endpoint in endpoints.values() if delivered]
        where = f" to {' and '.join(places)}" if places else ""
        spans, sources = words.count(importer.spans, "span"), words.count(imported, "file")
        print(printable(f"Imported {spans} from {sources}{where}"))
    return 0 if delivered and all(results) else 1
