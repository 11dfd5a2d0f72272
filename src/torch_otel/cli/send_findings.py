"""`torch-otel report --send`: writes to the backend the findings that it does not have yet."""

import argparse
import time

from torch_otel_exporters.records import TRACES

from .. import schema
from ..reporting import finding_spans, words
from ..reporting.findings.common import Finding
from ..reporting.run import Run
from . import runs
from .common import PATIENCE, complain, reading
from .send import endpoints_to_send_to, scratch_writer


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
