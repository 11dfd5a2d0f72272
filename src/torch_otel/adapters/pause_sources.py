"""Checkpoints, garbage collection, profilers and the start of a DataLoader, for the ledger."""

import gc
from typing import Any

from .._torch import pause_hooks
from .._torch.recorder import Tap
from ..core.services import Adapter, Services


class PauseSources(Adapter):
    """Connects torch's functions to `Services.pauses`, and the collector to the recorder."""

    def install(self, services: Services) -> None:
        timers = services.pauses.begin, services.pauses.end
        self._on_collection: Any = None
        self._checkpoints = pause_hooks.DistributedCheckpoints(*timers)
        services.torch_imported.add(lambda: pause_hooks.install(services.patches, *timers))
        services.recorders.replaced.add(lambda _: self._time_collections(services.recorders.tap))

    def _time_collections(self, tap: Tap | None) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        self._on_collection = tap and tap.on_collection
        if self._on_collection:
            gc.callbacks.append(self._on_collection)

    def uninstall(self) -> None:
        self._time_collections(None)
        self._checkpoints.detach()
