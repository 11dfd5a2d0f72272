"""What only the job can say when it stops making progress: its collectives in flight, and, for
where the courier may not read its memory, its threads' stacks."""

import itertools
import json
import sys
import threading
import time
import traceback
from typing import Any

from .._torch import flight_recorder
from ..core.services import Adapter, Services
from ..core.steps.open_work import OpenWork

_STACKS_AFTER, _COLLECTIVES_AFTER = 1.5, 3.5  # seconds, just ahead of the courier's records
_MAX_FRAMES, _MAX_THREADS = 60, 3


class StallNotes(Adapter):
    """Leaves a note in the open work. It needs the GIL, so the courier never waits for one."""

    def install(self, services: Services) -> None:
        self._services = services
        self._progress, self._since, self._due = -1, 0.0, 0.0
        self._collectives: dict[str, Any] | None = None

    def tick(self, is_once_a_second: bool) -> None:
        open_work, steps = self._services.output.open_work, self._services.steps
        if not (is_once_a_second and open_work):
            return
        status, now = open_work.status(), time.monotonic()
        if status.progress != self._progress:
            self._progress, self._since, self._collectives = status.progress, now, None
            self._due = max(_STACKS_AFTER, 2 * status.typical / 1e9)
        quiet = now - self._since
        if quiet >= self._due and (steps.open or status.is_rank):
            self._due = min(quiet * 1.5, quiet + 30)
            # A compile may be capturing a CUDA graph, which a query of an event would break.
            is_safe = status.pause != "compile" and quiet >= _COLLECTIVES_AFTER
            if self._collectives is None and is_safe:
                with self._services.device.no_new_capture:
                    if not self._services.device.captures:
                        self._collectives = {}  # one try, even if it fails
                        self._collectives = flight_recorder.state_now()
            self._leave_note(open_work)

    def _leave_note(self, open_work: OpenWork) -> None:
        steps = list(self._services.steps.open.values())[:_MAX_THREADS]
        wanted = {step.thread for step in steps} or {threading.main_thread().ident or 0}
        ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        stacks = {
            ids.get(thread) or 0: [
                (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
                for frame, line in itertools.islice(traceback.walk_stack(top), _MAX_FRAMES)
            ]
            for thread, top in sys._current_frames().items()
            if thread in wanted
        }
        note = {"progress": self._progress, "collectives": self._collectives or {}}
        if not open_work.leave_note(json.dumps({**note, "stacks": stacks}).encode()):
            open_work.leave_note(json.dumps(note).encode())
