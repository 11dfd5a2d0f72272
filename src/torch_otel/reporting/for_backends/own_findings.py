"""Makes the findings that one process can make by itself, from its latest summaries."""

import collections
import dataclasses
import time

from torch_otel_exporters.records import SpanRecord

from ... import schema
from ...core.steps.sampling import Allowance
from .. import caches, finding_spans, findings, process_reader, summary_format, summary_reader
from ..findings.common import Finding
from ..run import Process, Row, Run, Total
from ..summary_format import Summary

_MOST_BYTES, _MOST_OLD_ROWS = 50_000, 300  # of packed summaries; and of spans from before those
_SHARE_OF_A_CORE, _SECONDS_AT_ONCE = 0.002, 0.5
_LEAST_STUCK = 60.0  # seconds; a finding cannot be taken back if the request ends after all
_GROWTH, _MOST_FINDINGS = 4, 1000
# These rest on a share of the time or on stack samples, so they must be found twice in a row.
_UNSETTLED = {"slow_steps", "steady_cost", "slowdown", "memory_growth", "graph_breaks"}
_UNSETTLED |= {"guard_overhead", "pregraph_overhead"}
# A rank by itself cannot tell whether it is the cause of these, or only feels them.
_NEED_PEERS = ("hang", "long_running", "interrupted", "restart", "host_time")
_MEASURED_ON_THE_RANK = ("input", "gc", "checkpoint", "profiler")


def _is_its_own(finding: Finding, process: Process) -> bool:
    if finding.kind in ("slow_steps", "slowdown"):
        reason, has_line = finding.details.get("reason"), finding.details.get("location")
        sees_its_waits = "collective" not in process.missing and not process.may_run_ahead
        return reason in _MEASURED_ON_THE_RANK or bool(has_line and sees_its_waits)
    return finding.kind not in _NEED_PEERS


class OwnFindings:
    def __init__(self) -> None:
        self._recent: collections.deque[str] = collections.deque()
        self._old_rows: list[Row] = []
        self._old_totals = b""
        self._cpu = Allowance(_SHARE_OF_A_CORE, _SECONDS_AT_ONCE)
        self._found_last: set[str] = set()
        self._sent: dict[str, float] = {}  # the seconds that each had cost by then

    def add(self, packed: str) -> None:
        self._recent.append(packed)
        while len(self._recent) > 2 and sum(map(len, self._recent)) > _MOST_BYTES:
            old = summary_format.unpack(self._recent.popleft())
            compiles = [row for row in old.spans if row.name.partition(" ")[0] == schema.COMPILE]
            self._old_rows = (self._old_rows + compiles)[:_MOST_OLD_ROWS]
            self._old_totals = old.totals or self._old_totals

    def take(self, latest: Summary, is_settled: bool) -> list[SpanRecord]:
        """The findings that are new. `is_settled` says that no sample is still to come."""
        if not (self._cpu.has_some(time.monotonic_ns(), beyond=-1) or latest.is_last):
            return []
        began = time.thread_time()
        try:
            return self._new_spans(self._run(latest), latest.sent_at, is_settled)
        finally:
            caches.forget_all()
            self._cpu.spend(time.thread_time() - began)

    def _run(self, latest: Summary) -> Run:
        process, totals = Process(dict(latest.resource), is_alive=not latest.is_last), b""
        for row in self._old_rows:
            process_reader.add_row(process, row)
        for summary in map(summary_format.unpack, self._recent):
            summary_reader.add_summary(process, summary)
            totals = summary.totals or totals
        summary_reader.add_totals(process, totals, 0)
        earlier = Process()
        summary_reader.add_totals(earlier, self._old_totals, 0)
        for series in process.totals.keys() & earlier.totals.keys():
            now, then = process.totals[series], earlier.totals[series]
            process.totals[series] = Total(
                now.value - then.value, now.samples - then.samples, now.least
            )
        process_reader.finish(process)
        return Run([process], [])

    def _new_spans(self, run: Run, now: int, is_settled: bool) -> list[SpanRecord]:
        (process,) = run.processes
        found = findings.find(run, lambda _: None)
        if process.resource.get(schema.WORLD_SIZE, 1) > 1:
            found = [
                dataclasses.replace(
                    f, rank=process.rank, message=f"On rank {process.rank}: {f.message}"
                )
                for f in found
                if _is_its_own(f, process)
            ]
        found = [
            f for f in found if f.details.get("reason") != "request" or f.seconds >= _LEAST_STUCK
        ]
        by_id = {finding_spans.id_of(run.id, finding): finding for finding in reversed(found)}
        spans = []
        for key, finding in by_id.items():
            may_change = finding.kind in _UNSETTLED and not is_settled
            is_news = key not in self._sent or finding.seconds > _GROWTH * self._sent[key] > 0
            if (
                is_news
                and (key in self._found_last or not may_change)
                and len(self._sent) < _MOST_FINDINGS
            ):
                self._sent[key] = finding.seconds
                spans.append(finding_spans.span_for(run, finding, now))
        self._found_last = set(by_id)
        return spans
