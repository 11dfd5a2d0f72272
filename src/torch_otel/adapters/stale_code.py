"""Finds compiled code that ran after a method or a hook that it had inlined was changed.

Whether a change came before or after a region's last run cannot be seen afterwards, so the
recorder notes a few addresses as each region starts. Comparing them happens here, off that path.
"""

import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from opentelemetry import trace

from .. import safety, schema
from .._torch.assumptions import Assumptions, first_hook_id
from .._torch.guard_text import readable, without_literals
from .._torch.recorder import Recorder
from ..compilation import Compilation
from ..core.services import Adapter, Services
from ..core.tracing import clock

_INTERVAL = 1.0
_MAX_WATCHED = 1024


class _Watched(NamedTuple):
    """A cache entry, and what it takes for granted."""

    slot: int
    record: Compilation
    assumed: Assumptions


class StaleCode(Adapter):
    """Compares what each region last saw with what it was compiled for, once a second at most."""

    def install(self, services: Services) -> None:
        self._services, self._recorders = services, services.recorders
        self._watched: list[_Watched] = []
        self._checked_hook_ids: dict[int, int] = {}
        self._reported: set[tuple[str, str]] = set()
        self._next_check = 0.0
        self._lock = threading.RLock()
        services.compile_ended.add(lambda ended: self._watch(ended.record, ended.assumptions))
        services.steps.exporting.add(lambda step, _: self._check(step))
        services.recorders.replacing.add(lambda *_: self._check(force=True))
        services.recorders.replaced.add(self._watch_again)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def tick(self, is_once_a_second: bool) -> None:
        if is_once_a_second:
            self._check()

    def flush(self, deadline: float) -> None:
        steps = self._services.steps
        self._check(steps.parent() if steps.current() else None, force=True)

    def _watch_again(self, recorder: Recorder) -> None:
        watched, self._watched = self._watched, []
        for _, record, assumed in watched:
            self._watch(record, assumed)

    def _watch(self, record: Compilation, assumed: Assumptions | None) -> None:
        recorder, slot = self._recorders.recorder, self._recorders.slots.get(record.id or "")
        if recorder and slot and assumed and (assumed.methods or assumed.hookless):
            recorder.watch(slot, [(method.owner, method.name) for method in assumed.methods])
            self._checked_hook_ids[slot] = recorder.last_run(slot).next_hook_id
            self._watched = [*self._watched[1 - _MAX_WATCHED :], _Watched(slot, record, assumed)]

    def _check(self, parent: trace.Span | None = None, force: bool = False) -> None:
        if not self._watched or (not force and time.monotonic() < self._next_check):
            return
        if not self._lock.acquire(blocking=force):
            return
        try:
            self._next_check, start = time.monotonic() + _INTERVAL, clock.now()
            for watched in self._watched:
                for change in self._changes(watched):
                    if change not in self._reported:
                        self._reported.add(change)
                        self._report(watched.record, *change, parent, start)
        finally:
            self._lock.release()

    def _changes(self, watched: _Watched) -> Iterator[tuple[str, str]]:
        assert self._recorders.recorder is not None
        addresses, next_hook_id = self._recorders.recorder.last_run(watched.slot)
        for method, address in zip(watched.assumed.methods, addresses, strict=True):
            if address != method.address and method.owner() is not None:
                yield "method", method.label
        if next_hook_id != self._checked_hook_ids.get(watched.slot):  # some hook is new
            self._checked_hook_ids[watched.slot] = next_hook_id
            for reference, source in watched.assumed.hookless:
                module = reference()
                hook_id = None if module is None else first_hook_id(module)
                if hook_id is not None and hook_id < next_hook_id:
                    name = readable(source)
                    name = name if self._services.tracer.capture_values else without_literals(name)
                    yield "hook", f"{name} ({type(module).__name__})"

    def _report(
        self, record: Compilation, kind: str, target: str, parent: trace.Span | None, start: int
    ) -> None:
        attributes = {
            schema.STALE_KIND: kind,
            schema.STALE_TARGET: target,
            schema.COMPILE_ID: record.id,
            schema.FUNCTION: record.function,
        }
        span = self._services.tracer.start(
            schema.STALE_CODE, parent, start, attributes, important=True
        )
        span.add_event(schema.STALE, attributes)
        span.end()
        self._services.meters.add(schema.STALE_FINDS, 1)
        change = f"{target} was replaced" if kind == "method" else f"a hook was added to {target}"
        safety.say(
            f"{change} after {record.function} was compiled, and the compiled code ran without "
            "it; results may be wrong. Call torch.compiler.reset() after such a change"
        )
