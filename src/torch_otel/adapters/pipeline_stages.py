"""The rank's pipeline stages, so that it is compared only with ranks that do the same work."""

from .. import schema
from .._torch import pipelining
from ..core.services import Adapter, Services


class PipelineStages(Adapter):
    def install(self, services: Services) -> None:
        self._output, self._stages = services.output, set[int]()
        self._cancel = pipelining.watch(services.patches, self._add)

    def _add(self, stage: int) -> None:
        self._stages.add(stage)
        self._output.add_facts({schema.STAGE: ",".join(map(str, sorted(self._stages)))})

    def uninstall(self) -> None:
        self._cancel()
