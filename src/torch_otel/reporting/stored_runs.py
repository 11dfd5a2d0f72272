"""Lists and reads the runs whose summaries are in a trace store."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from tqdm import tqdm

from .. import schema
from ..importers.source import BadInput
from ..importers.trace_stores import Store
from . import summary_format
from .otlp_wire import decode_attributes
from .run import Run
from .run_builder import build_run
from .store_formats import decode_requests

_CLOCKS_MAY_DIFFER = 3600  # seconds


@dataclass
class ListedRun:
    run_id: str
    service: str
    ranks: int
    first_seen: float  # in Unix seconds


class StoredRuns:
    """Those that have sent a summary in the last `seconds`."""

    def __init__(self, store: Store, seconds: float) -> None:
        self.store, self._seconds = store, seconds

    @property
    def _window(self) -> tuple[int, int]:
        """A job that runs now may have sent its last `torch.run` span an hour ago."""
        reach = self._seconds + summary_format.LONGEST_TRACE + summary_format.LONGEST_INTERVAL
        return int(time.time() - reach), int(time.time()) + _CLOCKS_MAY_DIFFER

    def _fetched(self, found: dict[str, bytes | None], what: str) -> Iterator[bytes]:
        traces = self.store.traces(found)
        every = 0.1 if sys.stderr.isatty() else 5.0  # seconds; in a log each one stays
        for trace in tqdm(
            traces, what, len(found), False, mininterval=every, unit=" traces", delay=1
        ):
            if trace and b'"torch.' in trace:
                yield trace
            else:
                self.store.problems.add("the store no longer has some of its traces")

    def listed(self) -> list[ListedRun]:
        """The newest first."""
        found = self.store.search(schema.RUN, {schema.RUN_LISTED: "yes"}, *self._window)
        runs: dict[str, ListedRun] = {}
        for trace in self._fetched(found, "Listing runs"):
            with contextlib.suppress(msgspec.DecodeError):
                for run in _runs_in(trace):
                    known = runs.setdefault(run.run_id, run)
                    known.first_seen = min(known.first_seen, run.first_seen)
                    known.ranks = max(known.ranks, run.ranks)
        return sorted(runs.values(), key=lambda run: -run.first_seen)

    def read(self, run_id: str) -> Run:
        markers = self.store.search(schema.RUN, {schema.RUN_ID: run_id}, *self._window)
        wanted = dict.fromkeys(f"{int(key, 16) ^ 1:032x}" for key in markers)
        traces = self._fetched(wanted, f"Reading {run_id}")
        first = next(traces, None)
        if first is None:
            raise BadInput(
                f"it has no summary of the run {run_id} in that time. A job sends its first after 5 s. "
                "Leave out --run to list the runs, or look further back with --since"
            )
        run = build_run({self.store.address: itertools.chain([first], traces)})
        run.warnings.extend(
            f"it has only part of the run: {text}" for text in sorted(self.store.problems)
        )
        return run

    def findings_sent(self, run_id: str) -> set[str]:
        return set(self.store.search(schema.FINDING, {schema.RUN_ID: run_id}, *self._window))


def _runs_in(trace: bytes) -> Iterator[ListedRun]:
    """A rank may learn its run's id late, and then its last `torch.run` span has the right one."""
    for group in (group for request in decode_requests(trace) for group in request.groups):
        service = decode_attributes(group.resource.attributes).get(schema.SERVICE, "")
        if spans := sorted(group.spans, key=lambda span: span.start_time_unix_nano):
            facts, start = (
                decode_attributes(spans[-1].attributes),
                spans[0].start_time_unix_nano / 1e9,
            )
            yield ListedRun(
                str(facts.get(schema.RUN_ID)), service, facts.get(schema.WORLD_SIZE, 1), start
            )
