"""What was given to torch.compile, and has never run as compiled code."""

import weakref
from collections.abc import Iterable
from types import CodeType
from typing import Any

from ... import schema
from ..._torch import compile_requests
from ..._torch.compile_requests import Request
from ...core.services import Services
from ...user_code import is_users_file

_MOST_REQUESTS, _STEPS_TO_WAIT = 256, 100
_WRAP_IT = "`.compile()` does nothing on one of torch's own modules. Call `model = torch.compile(model)` instead."
_COMPILE_FORWARD = (
    "Only a call of the wrapper itself is compiled, and its other methods use the original module. "
    "Use `model.forward = torch.compile(model.forward)`, or give torch.compile the method that you call."
)


class UnusedRequests:
    """A request is used once Dynamo takes a frame for it, or traces its code for another one."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._waiting: dict[tuple[str, int], Request] = {}  # each holds its callback weakly
        self._used_places: set[tuple[str, int]] = set()
        self._traced: weakref.WeakSet[CodeType] = weakref.WeakSet()
        self._has_compiled = self._has_reported = self._was_turned_off = False
        with services.patches.feature("compiles that never run"):
            compile_requests.watch(services.patches, self._asked)
            compile_requests.watch_stance(services.patches, self._stance_changed)
        services.ending_in_order.add(lambda _: self._report(at_the_end=True))

    def _stance_changed(self) -> None:
        self._was_turned_off = True

    def _asked(self, request: Request) -> None:
        self._was_turned_off |= compile_requests.is_turned_off()
        place = request.file, request.line
        has_room = len(self._waiting) + len(self._used_places) < _MOST_REQUESTS
        if has_room and is_users_file(request.file) and place not in self._used_places:
            known = self._waiting.get(place)
            callbacks = known.callback if known else weakref.WeakSet()
            callbacks.add(request.callback)
            self._waiting[place] = request._replace(callback=callbacks)

    def frame_taken(self, callback: Any) -> None:
        self._has_compiled = True
        for place, request in list(self._waiting.items()):
            if callback in request.callback:
                self._used_places.add(place)
                self._waiting.pop(place, None)

    def code_traced(self, codes: Iterable[CodeType]) -> None:
        self._traced.update(codes if self._waiting else ())

    def tick(self) -> None:
        has_waited = self._services.steps.count >= _STEPS_TO_WAIT
        if has_waited and not (self._has_compiled or self._has_reported):
            self._has_reported = True
            self._report(at_the_end=False)

    def _report(self, at_the_end: bool) -> None:
        if self._was_turned_off or compile_requests.is_turned_off():
            return  # then the program has chosen to run it eagerly
        for request in list(self._waiting.values()):
            code = request.code
            is_used = code and (
                code in self._traced or (at_the_end and compile_requests.has_entries(code))
            )
            # A program need not call each function that it has decorated.
            if not is_used and (request.is_a_module or not self._has_compiled):
                fix = _WRAP_IT if request.is_built_in else _COMPILE_FORWARD
                attributes = {
                    schema.FUNCTION: request.name,
                    schema.CALL_SITE: f"{request.file}:{request.line}",
                    schema.FIX: fix if request.is_a_module else None,
                }
                self._services.tracer.start(
                    schema.NOT_COMPILED, None, None, attributes, important=True
                ).end()

    def after_fork(self) -> None:
        self._waiting = {}
