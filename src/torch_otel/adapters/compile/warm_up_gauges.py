"""The gauges that tell whether warm-up is over, and how near each function is to its limit."""

from torch_otel_exporters.records import LogRecord

from ... import schema
from ...core.services import Services
from ...core.tracing import clock


class WarmUpGauges:
    def __init__(self, services: Services) -> None:
        self._meters, self._output = services.meters, services.output
        self._is_warm: bool | None = None  # None until anything is compiled
        self._compiles_left: dict[str, int] = {}
        services.identity_changed.add(self._publish)  # a forked worker has got a courier of its own

    def mark_warm(self) -> None:
        if not self._is_warm:
            record = LogRecord(
                clock.now(), "warm-up is over", {schema.WARMED_UP: True}, is_warning=False
            )
            self._output.keep_records([record])
        self._is_warm = True
        self._publish()

    def compiled(self, function: str | None, compiles_left: int | None) -> None:
        self._is_warm = bool(self._is_warm)
        if function and compiles_left is not None:
            self._compiles_left[self._meters.function_label(function)] = compiles_left
        self._publish()

    def _publish(self) -> None:
        if self._is_warm is not None:
            self._meters.add(schema.WARM, int(self._is_warm))
        for function, left in list(self._compiles_left.items()) if self._meters.has_detail else ():
            self._meters.add(schema.COMPILES_LEFT, left, function)
