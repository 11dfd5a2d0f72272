"""Lets the courier sample this job and its DataLoader's workers, and tells it which those are."""

import ctypes

from torch_otel_exporters import journal
from torch_otel_exporters.records import LogRecord

from .. import schema
from .._torch import pause_hooks
from ..core.services import Adapter, Services
from ..core.tracing import clock

_PR_SET_PTRACER = 0x59616D61


class StackAccess(Adapter):
    """Under Yama's scope 1, only a process's ancestors and the one process it names may read it.

    Naming one takes back what MPI or UCX may have allowed to all. So a job names its courier only
    once that has been refused. A new worker has allowed nothing yet, and names it at once.
    """

    def install(self, services: Services) -> None:
        self._output, self._wants_samples = services.output, services.options.sample_stacks
        self._prctl = getattr(ctypes.CDLL(None), "prctl", None)
        services.torch_imported.add(
            lambda: pause_hooks.watch_workers(services.patches, self._workers_started)
        )
        if self._output.shares_a_courier:
            self.after_fork()

    def after_fork(self) -> None:
        if self._wants_samples:
            self._name_courier()

    def tick(self, is_once_a_second: bool) -> None:
        open_work = self._output.open_work
        if open_work and open_work.status().is_unreadable:
            self._name_courier()
            open_work.show_unreadable(False)

    def _name_courier(self) -> None:
        """Without Yama this fails, and nothing is lost."""
        if self._prctl and (courier := self._output.courier):
            pid = courier.journal.header[journal.COURIER]
            self._prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))

    def _workers_started(self, pids: list[int]) -> None:
        if courier := self._output.courier:
            facts = {schema.WORKERS: pids}
            record = LogRecord(clock.now(), "workers have started", facts, is_warning=False)
            courier.keep_records([record], at_once=True)
