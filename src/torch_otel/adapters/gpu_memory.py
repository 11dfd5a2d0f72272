"""The caching allocator's memory as gauges, and the accelerator's identity once one is in use."""

import threading
import time

from torch_otel_exporters import job_signals

from .. import safety, schema
from .._torch import accelerator
from ..core.services import Adapter, Services

_WAIT_AT_A_FLUSH = 0.25


class GpuMemory(Adapter):
    """Polls on a thread of its own, since the allocator's lock can be held for as long as a hang."""

    def install(self, services: Services) -> None:
        self._services, self._has_failed = services, False
        self._poll: threading.Thread | None = None

    def after_fork(self) -> None:
        self._poll = None

    def tick(self, is_once_a_second: bool) -> None:
        device_type = accelerator.type_in_use() if is_once_a_second else None
        if device_type is None or self._has_failed or (self._poll and self._poll.is_alive()):
            return
        if self._poll is None:
            self._services.output.add_facts({schema.ACCELERATOR: device_type})
        with job_signals.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
            self._poll = safety.start_thread("torch-otel-memory", lambda: self._read(device_type))

    def flush(self, deadline: float) -> None:
        self.tick(True)
        if self._poll:
            self._poll.join(min(_WAIT_AT_A_FLUSH, max(0.0, deadline - time.monotonic())))

    def _read(self, device_type: str) -> None:
        services = self._services
        reserved_on: dict[int, int] = {}
        most_allocated = 0
        try:
            for index in range(accelerator.device_count(device_type)):
                allocated, reserved = self._memory(device_type, index)
                if reserved:
                    reserved_on[index], most_allocated = reserved, max(allocated, most_allocated)
                    services.meters.add(schema.MEMORY_ALLOCATED, allocated, index)
                    services.meters.add(schema.MEMORY_RESERVED, reserved, index)
        except RuntimeError as error:  # such as an allocator that keeps no totals
            job_signals.reraise_if_from_handler()
            self._has_failed = True
            reason = str(error).partition("\n")[0]
            safety.say_once(f"device memory is not reported: {reason}")
        if open_work := services.output.open_work:
            open_work.show_device_memory(most_allocated)
        if reserved_on:
            known = services.device.index
            services.device.index = fullest = max(reserved_on, key=reserved_on.__getitem__)
            if fullest != known and (gpu := accelerator.gpu(device_type, fullest)):
                keys = schema.GPU_MODEL, schema.GPU_UUID, schema.GPU_CAPACITY
                services.output.add_facts(dict(zip(keys, gpu, strict=True)))

    def _memory(self, device_type: str, index: int) -> tuple[int, int]:
        tap = self._services.recorders.tap
        is_native = tap and accelerator.is_built_for(device_type)
        found = tap.device_memory(device_type, index) if tap and is_native else None
        return found or accelerator.memory(device_type, index)
