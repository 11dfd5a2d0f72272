"""What the adapters know of the job's accelerator, and whether it may be touched now."""

import threading

from .._torch import accelerator
from .._torch.patches import Patches
from ..subscribers import Subscribers


class Device:
    """A query or a synchronisation from any thread breaks a graph capture.

    So whoever makes one holds `no_new_capture`, and looks at `captures` first.
    """

    def __init__(self) -> None:
        self.index: int | None = None  # of the device that holds most of the job's memory
        self.captures: set[int] = set()
        self.has_captured = False
        self.captures_changed: Subscribers[[]] = Subscribers()
        self.no_new_capture = threading.RLock()

    def watch_captures(self, patches: Patches) -> None:
        accelerator.watch_captures(patches, self._capture_begins, self._capture_ended)

    def after_fork(self) -> None:
        self.index, self.captures, self.no_new_capture = None, set(), threading.RLock()

    def _capture_begins(self, graph: int) -> None:
        with self.no_new_capture:
            self.captures.add(graph)
        self.has_captured = True
        self.captures_changed.notify()

    def _capture_ended(self, graph: int) -> None:
        self.captures.discard(graph)
        self.captures_changed.notify()
