"""Checkpoints, garbage collection, profilers and DataLoaders, for the ledger."""

import gc
from typing import Any

from .._torch import pause_hooks
from .._torch.recorder import Recorder
from ..core.pause_timer import Pause
from ..core.services import Adapter, Services


class PauseSources(Adapter):
    """Connects torch's functions to `Services.pauses`, and the collector to the recorder."""

    def install(self, services: Services) -> None:
        self._services = services
        self._on_collection: Any = None
        self._checkpoints = pause_hooks.DistributedCheckpoints(
            services.pauses.begin, services.pauses.end
        )
        services.torch_imported.add(self._hook_torch)
        services.recorders.replaced.add(self._time_collections)

    def _hook_torch(self) -> None:
        patches, pauses = self._services.patches, self._services.pauses
        pause_hooks.install(patches, pauses.begin, pauses.end)
        if self._services.recorders.tap is None:
            pause_hooks.watch_fetches(patches, self._begin_fetch, pauses.end)

    def _begin_fetch(self) -> Pause | None:
        """The tap may have been built since."""
        return None if self._services.recorders.tap else self._services.pauses.begin("input")

    def _time_collections(self, recorder: Recorder | None) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        self._on_collection = recorder and recorder.on_collection
        if self._on_collection:
            gc.callbacks.append(self._on_collection)

    def uninstall(self) -> None:
        self._time_collections(None)
        self._checkpoints.detach()
