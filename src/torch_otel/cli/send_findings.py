"""`torch-otel report --send`: writes to the backend the findings that it does not have yet."""

import argparse
import time

from torch_otel_exporters.records import RUNNING, TRACES

from .. import schema
from ..reporting import finding_spans, words
from ..reporting.findings.common import Finding
from ..reporting.run import Process, Run
from . import runs
from .common import PATIENCE, complain, reading
from .send import endpoints_to_send_to, scratch_writer

_LONGEST_SILENCE_NS = 15 * 60 * 10**9
_OF_A_DEATH = ("interrupted", "out_of_memory")


def _is_silent(process: Process) -> bool:
    """It has not said that it ended, so its summaries may only be late."""
    is_recent = time.time_ns() - process.last_seen < _LONGEST_SILENCE_NS
    return process.states == {RUNNING} and is_recent and not process.is_alive


def may_still_run(run: Run) -> bool:
    return any(process.is_alive or _is_silent(process) for process in run.processes)


class FindingSender:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._spool_dir, endpoints = endpoints_to_send_to(arguments)
        self._endpoints = {TRACES: endpoints[TRACES]}
        self._sent: set[str] = set()  # a store takes a while to show what it was sent

    def send(self, run: Run, found: list[Finding]) -> bool:
        """False if the endpoint did not take them."""
        stored = runs.stored_runs(self._arguments)
        with reading(stored.store.address):
            self._sent |= stored.findings_sent(run.id)
        if any(map(_is_silent, run.processes)):  # a finding cannot be taken back
            found = [finding for finding in found if finding.kind not in _OF_A_DEATH]
        by_id = {finding_spans.id_of(run.id, finding): finding for finding in reversed(found)}
        new = {key: finding for key, finding in by_id.items() if key not in self._sent}
        spans = [finding_spans.span_for(run, finding, time.time_ns()) for finding in new.values()]
        service = run.processes[0].resource.get(schema.SERVICE, "torch-otel")
        with scratch_writer(self._endpoints, self._spool_dir) as writer:
            writer.send_spans({schema.SERVICE: service, schema.RUN_ID: run.id}, spans)
            is_sent = writer.wait(PATIENCE) and not writer.losses
        address = self._endpoints[TRACES].address
        if not is_sent:
            complain(f"the findings were not delivered to {address}")
        elif new or not self._arguments.every:
            self._sent.update(new)
            complain(
                f"sent {words.count(len(new), 'finding')} to {address}, which had {len(by_id) - len(new)} already"
            )
        return is_sent
