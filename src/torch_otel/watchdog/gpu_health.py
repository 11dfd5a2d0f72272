"""What NVML says of the job's GPU: throttling, ECC errors and Xid errors.

It is read through NVIDIA's own bindings, `nvidia-ml-py`, and only if they are installed. NVML can
block on a GPU that is failing, so it is called on a thread of its own.
"""

import contextlib
import importlib
import threading
from typing import Any

from torch_otel_exporters.courier.batcher import JobFacts
from torch_otel_exporters.records import Attributes, LogRecord

from .. import safety, schema
from ..core.steps.step_lists import take_all
from ..core.tracing import clock

_READ_EVERY, _WAIT_AT_THE_END = 2.0, 0.5  # seconds
_MOST_XIDS = 16
_THROTTLES = {
    "SwPowerCap": "its power cap",
    "SwThermalSlowdown": "its temperature",
    "HwThermalSlowdown": "its temperature, in hardware",
    "HwPowerBrakeSlowdown": "the power brake",
    "HwSlowdown": "a slowdown in hardware",
}


class GpuHealth:
    """`facts` is the latest reading, or empty. Each change of it becomes a log record."""

    def __init__(self) -> None:
        self.facts: Attributes = {}
        self._changes: list[LogRecord] = []
        self._thread: threading.Thread | None = None
        self._is_ending = threading.Event()

    def observations(self, job: JobFacts) -> list[LogRecord]:
        if self._thread is None and (uuid := job.resource.get(schema.GPU_UUID)):
            self._thread = safety.start_thread("nvml", lambda: self._watch(uuid))
        if self._thread and job.has_ended:
            self._is_ending.set()
            self._thread.join(_WAIT_AT_THE_END)
        return take_all(self._changes)

    def _watch(self, uuid: str) -> None:
        try:
            nvml: Any = importlib.import_module("pynvml")
        except ImportError:
            return
        try:
            gpu = _Gpu(nvml, uuid)
        except nvml.NVMLError:  # there is no driver here, or this is a part of a GPU
            return
        is_last = False
        while True:
            if (facts := gpu.read()) != self.facts:
                self.facts = facts
                # A busy GPU reaches its power cap now and then, which is nothing to warn of.
                is_bad = any(value for key, value in facts.items() if key != schema.GPU_THROTTLED)
                self._changes.append(LogRecord(clock.now(), "GPU health", facts, is_warning=is_bad))
            if is_last:
                return
            is_last = self._is_ending.wait(_READ_EVERY)


class _Gpu:
    """A GPU may lack any of these readings, and then the others are still taken."""

    def __init__(self, nvml: Any, uuid: str) -> None:
        nvml.nvmlInit()
        self._nvml, self._handle = nvml, nvml.nvmlDeviceGetHandleByUUID(uuid)
        self._events = self._earlier_errors = None
        self._xids: list[int] = []
        with contextlib.suppress(nvml.NVMLError):
            self._earlier_errors = self._ecc_errors()
        with contextlib.suppress(nvml.NVMLError):
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self._handle, nvml.nvmlEventTypeXidCriticalError, events)
            self._events = events

    def _ecc_errors(self) -> int:
        kind = self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC
        return int(self._nvml.nvmlDeviceGetTotalEccErrors(self._handle, *kind))

    def read(self) -> Attributes:
        nvml, facts = self._nvml, dict[str, Any]()
        if self._events is not None:
            with contextlib.suppress(nvml.NVMLError):  # it times out when there is no more
                while len(self._xids) < _MOST_XIDS:
                    self._xids.append(nvml.nvmlEventSetWait(self._events, 0).eventData)
            facts[schema.GPU_XIDS] = sorted(set(self._xids))
        try:
            if self._earlier_errors is not None:
                facts[schema.GPU_ECC_ERRORS] = self._ecc_errors() - self._earlier_errors
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
            facts[schema.GPU_THROTTLED] = [
                text
                for name, text in _THROTTLES.items()
                if reasons & getattr(nvml, f"nvmlClocksThrottleReason{name}")
            ]
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                facts[schema.GPU_PROBLEM] = str(error)
        return facts
