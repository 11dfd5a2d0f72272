"""Counts the calls of functions that Dynamo has given up on, for which torch emits nothing."""

import weakref
from typing import Any

from ... import schema
from ..._torch import skips
from ...core.services import Services


class _Function:
    """A skipped function, and its calls since then."""

    def __init__(self, name: str, callback: Any, needs_tensors: bool) -> None:
        self.name, self._callback, self._needs_tensors = name, weakref.ref(callback), needs_tensors
        self.calls = self.counted = self.on_a_span = 0

    def called(self, callback: Any) -> None:
        if self._callback() is callback and (not self._needs_tensors or skips.call_has_tensors()):
            self.calls += 1

    def publish(self, services: Services, is_flush: bool) -> None:
        """A span for each flush and each tenfold growth tells backends that take no metrics."""
        calls = self.calls
        if calls > self.counted:
            services.meters.add(
                schema.SKIPPED_CALLS,
                calls - self.counted,
                services.meters.function_label(self.name),
            )
        if calls > self.on_a_span * (1 if is_flush else 10):
            attributes = {schema.FUNCTION: self.name, schema.EAGER_CALLS: calls}
            services.tracer.start(
                f"{schema.SKIPPED} {self.name}", None, None, attributes, important=True
            ).end()
            self.on_a_span = calls
        self.counted = calls


class SkippedCalls:
    """Known by the callback of their torch.compile wrapper. No call is watched until one is added."""

    def __init__(self, services: Services) -> None:
        self._services, self._is_watching = services, False
        self._functions: dict[int, _Function] = {}

    def add(self, name: str, callback: Any, needs_tensors: bool) -> None:
        """With `needs_tensors`, a call that has none would not be compiled anyway."""
        self.forget(callback)
        self._functions[id(callback)] = _Function(name, callback, needs_tensors)
        if not self._is_watching:
            self._is_watching = True
            skips.watch_calls(self._services.patches, self._called)

    def forget(self, callback: Any) -> None:
        if function := self._functions.pop(id(callback), None):
            function.publish(self._services, is_flush=True)

    def _called(self, callback: Any) -> None:
        if function := self._functions.get(id(callback)):
            function.called(callback)

    def publish(self, is_flush: bool) -> None:
        for function in list(self._functions.values()):
            function.publish(self._services, is_flush)

    def after_fork(self) -> None:
        self._functions = {}
