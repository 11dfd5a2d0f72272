"""`torch-otel send`. Spool files go once they are delivered; run folders are only read."""

import argparse
import collections
import contextlib
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from torch_otel_exporters import folders
from torch_otel_exporters.courier import spool
from torch_otel_exporters.courier.writer import Writer
from torch_otel_exporters.records import LOGS, METRICS, TRACES
from torch_otel_exporters.settings import CourierConfig, Endpoint

from ..reporting import run_folder, words
from .common import PATIENCE, CommandError, complain, configure, reading

_SIGNALS = {"resourceSpans": TRACES, "resourceMetrics": METRICS, "resourceLogs": LOGS}
_SPOOL_AHEAD = 16 << 20  # bytes that may wait for the endpoint before reading pauses
_Delivered = collections.Counter[str]  # items, by signal


def endpoints_to_send_to(arguments: argparse.Namespace) -> tuple[str | None, dict[str, Endpoint]]:
    """With the folder that the user has chosen for spools, if any."""
    options, endpoints, _ = configure(arguments)
    if TRACES not in endpoints:
        raise CommandError("say where to send: --endpoint URL, or OTEL_EXPORTER_OTLP_ENDPOINT")
    return options.spool_dir, endpoints


@contextlib.contextmanager
def scratch_writer(endpoints: dict[str, Endpoint], spool_dir: str | None) -> Iterator[Writer]:
    """For data that can be made again, so nothing is left in its spool."""
    scratch = folders.new_spool_folder(spool_dir, "send")
    writer = Writer(CourierConfig(endpoints, None, scratch, sys.maxsize))
    assert writer.sender is not None
    try:
        yield writer
    finally:
        writer.sender.stop()
        writer.sender.spool.close()
        shutil.rmtree(scratch, ignore_errors=True)


def main(arguments: argparse.Namespace) -> int:
    spool_dir, endpoints = endpoints_to_send_to(arguments)
    folder: Path = arguments.folder
    if not folder.is_dir():
        raise CommandError(f"{folder}: there is no such folder")
    delivered: _Delivered = collections.Counter()
    with reading(folder):
        batches = (file for file in folder.rglob("*.pb") if spool.FILE_NAME.fullmatch(file.name))
        spools = sorted({file.parent for file in batches})
        files = sorted(file for file in folder.rglob("*.jsonl*") if file.is_file())
        if not spools and not files:
            raise CommandError(f"{folder}: it holds nothing to send")
        results = [_send_spool(found, endpoints, delivered) for found in spools]
        if files:
            results.append(_send_files(files, endpoints, spool_dir, delivered))
    print(f"Sent {words.count(delivered[TRACES], 'span')} to {endpoints[TRACES].address}")
    return 0 if all(results) else 1


def _send_spool(folder: Path, endpoints: dict[str, Endpoint], delivered: _Delivered) -> bool:
    try:
        writer = Writer(CourierConfig(endpoints, None, str(folder), sys.maxsize), keep_refused=True)
    except (BlockingIOError, ValueError) as error:
        complain(f"{folder}: {getattr(error, 'strerror', error)}")
        return False
    assert writer.sender is not None
    for batch in writer.sender.spool.waiting():
        if batch.signal not in endpoints:
            writer.sender.spool.remove(batch, keep_file=True)
    writer.wait(PATIENCE)
    delivered.update(writer.sender.delivered)
    return writer.close() and not writer.losses


def _send_files(
    files: list[Path], endpoints: dict[str, Endpoint], spool_dir: str | None, delivered: _Delivered
) -> bool:
    with scratch_writer(endpoints, spool_dir) as writer:
        complete = all(_send_file(file, writer) for file in files) and writer.wait(PATIENCE)
    assert writer.sender is not None
    delivered.update(writer.sender.delivered)
    if not complete:
        complain("not everything was delivered; the run folder is unchanged")
    return complete and not writer.losses


def _send_file(file: Path, writer: Writer) -> bool:
    damaged = 0
    for line in run_folder.requests_in(file, complain):
        try:
            request = json.loads(line)
            writer.put_json(next(_SIGNALS[key] for key in request if key in _SIGNALS), request)
        except (ValueError, TypeError, KeyError, AttributeError, StopIteration, RecursionError):
            damaged += 1
        if not writer.wait(PATIENCE, _SPOOL_AHEAD):
            return False
    if damaged:
        complain(f"{file}: {damaged} torn or damaged lines were left out")
    return True
