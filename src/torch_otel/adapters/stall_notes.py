"""What only the job can say when it stops making progress: its collectives in flight, and, for
where the courier may not read its memory, its threads' stacks."""

import json
import sys
import threading
import time

from torch_otel_exporters import job_signals
from torch_otel_exporters.records import Attributes

from .. import safety
from .._torch import accelerator, flight_recorder
from .._torch.flight_recorder import Outline
from ..core.services import Adapter, Services
from ..core.stack_text import is_idle_event_loop, stack_below
from ..core.steps.open_work import OpenWork

_STACKS_AFTER, _COLLECTIVES_AFTER = 1.5, 3.0  # seconds; the courier tells of a stall at 3 and 6
_MAX_THREADS = 3


class StallNotes(Adapter):
    """Leaves a note in the open work. It needs the GIL, so the courier never waits for one."""

    def install(self, services: Services) -> None:
        self._services = services
        self._progress, self._since, self._due = -1, 0.0, 0.0
        self._outline: Outline | None = None
        # The recorder's entries hold only for the progress and the outline that they were read at.
        self._asked_at: object = None
        self._entries: dict[object, Attributes] = {}
        self._reader: threading.Thread | None = None

    def tick(self, is_once_a_second: bool) -> None:
        open_work, steps = self._services.output.open_work, self._services.steps
        if not (is_once_a_second and open_work):
            return
        status, now = open_work.status(), time.monotonic()
        if status.progress != self._progress:
            self._progress, self._since, self._outline = status.progress, now, None
            self._due = max(_STACKS_AFTER, 2 * status.typical / 1e9)
        quiet = now - self._since
        if (quiet >= self._due or self._outline) and (steps.open or status.is_rank):
            earlier, self._outline = self._outline, safety.shielded(flight_recorder.outline)()
            if quiet >= self._due or earlier != self._outline:
                self._due = min(quiet * 1.5, quiet + 30)
                self._leave_note(open_work)
            if status.is_rank and status.pause != "compile" and quiet >= _COLLECTIVES_AFTER:
                self._ask_for_entries()

    def _ask_for_entries(self) -> None:
        """On a thread of its own, since the device may not answer for as long as the hang lasts."""
        moment = self._progress, self._outline
        if self._asked_at != moment and not (self._reader and self._reader.is_alive()):
            self._asked_at = moment
            with job_signals.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
                self._reader = safety.start_thread("torch-otel-collectives", self._read_entries)

    def _read_entries(self) -> None:
        moment = self._asked_at
        self._entries = {moment: flight_recorder.state_now(self._dump_without_gil)}
        if moment == (self._progress, self._outline):
            self._due = 0.0

    def _dump_without_gil(self) -> bytes | None:
        tap, device = self._services.recorders.tap, self._services.device
        if tap is None or device.index is None or device.captures:
            return None
        with accelerator.selected(device.index):  # or this thread would give device 0 a context
            return tap.dump_nccl_record()

    def _leave_note(self, open_work: OpenWork) -> None:
        steps = list(self._services.steps.open.values())[:_MAX_THREADS]
        wanted = {step.thread for step in steps} or {threading.main_thread().ident or 0}
        ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        tops = sys._current_frames().items()
        stacks = {
            ids.get(thread) or 0: stack_below(top) for thread, top in tops if thread in wanted
        }
        outline = self._outline
        note = {
            "progress": self._progress,
            "collectives": self._entries.get((self._progress, outline), {}),
            "only_awaits": bool(steps) and all(map(is_idle_event_loop, stacks.values())),
            "sees_ranges": self._services.recorders.tap is not None,
            "has_graphs": self._services.device.has_captured,
            "waits": outline and outline.waits,
            "records_batches": not outline or outline.records_batches,
        }
        if not open_work.leave_note(json.dumps({**note, "stacks": stacks}).encode()):
            open_work.leave_note(json.dumps(note).encode())

    def after_fork(self) -> None:
        self._reader = None
