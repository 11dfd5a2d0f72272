"""Tells when torch saves a checkpoint, starts a DataLoader's workers, or works on a profile."""

import io
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import safety
from .importing import when_imported
from .patches import Patches

Begin = Callable[[str], Any]  # is given the category, and its result goes to `End`
End = Callable[[Any], object]
_DCP_LOGGER = "torch.distributed.checkpoint.logger"


def install(patches: Patches, begin: Begin, end: End) -> None:
    import torch

    def surround(category: str, owner: Any, *names: str) -> None:
        for name in names:
            patches.surround(owner, name, lambda *_, **__: begin(category), end)

    def begin_unless_pickling(_: Any = None, file: Any = None, *rest: Any, **kw: Any) -> Any:
        # Pickling a tensor saves its storage to memory, in the old format (2.8 to 2.14).
        return None if isinstance(file, io.BytesIO) else begin("checkpoint")

    # `save` itself may have been imported by name already, so these are the functions that it calls.
    saving = torch.serialization
    with patches.feature("checkpoint time"):
        surround("checkpoint", saving, "_open_zipfile_writer", "_save")
        surround("checkpoint", saving._open_zipfile_writer_file, "__exit__")
        surround("checkpoint", saving._open_zipfile_writer_buffer, "__exit__")
        patches.surround(saving, "_legacy_save", begin_unless_pickling, end)
    with patches.feature("DataLoader start time"):
        surround("input", torch.utils.data.DataLoader, "_get_iterator")
    with patches.feature("profiler time"):
        profile = torch.profiler.profile
        surround("profiler", profile, "prepare_trace", "start_trace", "stop_trace", "_trace_ready")
        surround("profiler", profile, "export_chrome_trace", "key_averages", "events")


def watch_fetches(patches: Patches, begin: Callable[[], Any], end: End) -> None:
    """The tap needs no such wrapper, since it sees the range that torch opens for each fetch."""
    import torch

    with patches.feature("DataLoader time"):
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        patches.surround(iterator, "__next__", lambda *_: begin(), end)


def watch_workers(patches: Patches, started: Callable[[list[int]], object]) -> None:
    """Tell the pids of the worker processes that a DataLoader starts."""
    import torch

    def made(iterator: Any, *_: Any) -> None:
        if pids := [worker.pid for worker in getattr(iterator, "_workers", ())]:
            started(pids)

    with patches.feature("DataLoader workers"):
        patches.observe(torch.utils.data.DataLoader, "_get_iterator", after=made)


class DistributedCheckpoints(logging.Filter):
    """Listens to the start and end that torch logs for each of its functions, and drops nothing."""

    def __init__(self, begin: Begin, end: End) -> None:
        super().__init__()
        self._begin, self._end = begin, end
        self._open: dict[tuple[int, str], Any] = {}
        self._logger: logging.Logger | None = None
        self._cancel = when_imported(_DCP_LOGGER, self._attach)

    def _attach(self) -> None:
        self._logger = getattr(sys.modules[_DCP_LOGGER], "_dcp_logger", None)
        if self._logger:
            self._logger.addFilter(self)

    def detach(self) -> None:
        self._cancel()
        if self._logger:
            self._logger.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        safety.shielded(self._note)(record.msg)
        return True

    def _note(self, message: Any) -> None:
        name = message.get("func_name") if isinstance(message, dict) else None
        if name in ("save", "async_save", "load"):
            key = threading.get_ident(), name
            if message.get("event") == "start":
                self._open[key] = self._begin("checkpoint")
            elif pause := self._open.pop(key, None):
                self._end(pause)
