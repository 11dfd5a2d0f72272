"""Writes a finished window to disk, and has another process turn it into spans."""

import os
import pickle
import shutil
import tempfile
import threading
from typing import Any

from torch_otel_exporters import children, job_signals
from torch_otel_exporters.folders import make_private_folder, open_private
from torch_otel_exporters.records import SpanRecord
from torch_otel_exporters.tasks import Tasks

from ... import safety
from ...core.services import Services
from .job import JOB_FILE, TRACE_FILE, WindowJob
from .on_demand import Mailbox

CONVERTER = "torch_otel.importers.live_window"  # a job never imports it


class Conversion:
    """The courier runs the converter, unless the spans must come back for an SDK provider."""

    def __init__(self, services: Services, mailbox: Mailbox) -> None:
        self._services, self._mailbox = services, mailbox
        self.after_fork()

    def after_fork(self) -> None:
        self._tasks, self._lock = Tasks(), threading.RLock()
        self._converted: list[SpanRecord] = []

    def start(self, job: WindowJob, profiler: Any, saved: str | None) -> None:
        """`saved` is the trace file, if the profiler has written it already."""
        output, folder = self._services.output, ""
        try:
            make_private_folder(str(self._mailbox.folder))
            folder = tempfile.mkdtemp(prefix="window-", dir=self._mailbox.folder)
            if saved:
                shutil.copyfile(saved, os.path.join(folder, TRACE_FILE))
            else:
                profiler.export_chrome_trace(os.path.join(folder, TRACE_FILE))
            with open(os.path.join(folder, JOB_FILE), "wb", opener=open_private) as file:
                pickle.dump(job, file)
            command = children.module_command(CONVERTER, folder)
            if output.provider is not None or not output.courier:
                self._tasks.add(command)
            elif not output.courier.run_task(command):
                shutil.rmtree(folder)
        except (OSError, RuntimeError) as error:
            job_signals.reraise_if_from_handler()
            shutil.rmtree(folder, ignore_errors=True)
            safety.say_once(f"a profile window was lost: {getattr(error, 'strerror', error)}")

    def backlog(self) -> int:
        """Windows that are written but not yet converted."""
        with job_signals.suppress(OSError):
            return sum(name.startswith("window-") for name in os.listdir(self._mailbox.folder))
        return 0

    def collect(self) -> bool:
        """Pass on the spans that have come back. True while a conversion is under way."""
        with self._lock:
            for frame in self._tasks.poll():
                if frame.payload:
                    self._converted += map(SpanRecord.unpack, frame.payload)
                else:  # the end of a trace, whose parents and children must be made together
                    converted, self._converted = self._converted, []
                    self._services.tracer.emit(converted)
            return bool(self._tasks)
