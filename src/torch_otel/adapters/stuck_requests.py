"""Finds one request that is stuck while its process goes on, or while its event loop is idle.

The courier sees only whether the whole process makes progress. In these cases the GIL is free, so
the job can look itself, and it can tell which thread or task has the request.
"""

import contextvars
import gc
import itertools
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals
from torch_otel_exporters.records import LogRecord

from .. import schema
from ..core.services import Adapter, Services
from ..core.stack_text import Frame, described, stack_attributes, stack_below
from ..core.steps.sampling import FIRST_STEPS
from ..core.steps.step import Step
from ..core.tracing import context
from ..core.tracing.context import STEP_KEY
from ..user_code import is_users_file

_TYPICAL_STEPS, _LOOKS_WITHOUT_CHANGE, _MOST_WATCHED = 20, 3, 64
_LEAST_AWAITED = 15.0  # seconds, while too few steps have ended that it could be compared with


class _Place(NamedTuple):
    frames: list[Frame]
    future: object = None  # what a task awaits there; a thread that is blocked has none


@dataclass
class _Watched:
    place: _Place
    looks: int = 1
    told_at: float = 0.0  # its age in seconds


def _token_in(copied: object) -> object:
    is_a_context = isinstance(copied, contextvars.Context) and context.variable
    return copied.get(context.variable, {}).get(STEP_KEY) if is_a_context else None  # type: ignore[attr-defined]


def _pool_threads(tops: dict[int, FrameType]) -> Iterator[tuple[object, FrameType]]:
    """FastAPI and Starlette run plain functions in AnyIO's threads, in the request's context."""
    for top in tops.values():
        for frame, _ in list(traceback.walk_stack(top))[1:][-5:]:
            is_anyio = "/anyio/" in frame.f_code.co_filename
            if token := is_anyio and _token_in(frame.f_locals.get("context")):
                yield token, top


def _awaited_frames(task: Any) -> list[Frame]:
    frames, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return described(reversed(frames))


def _tasks(loop: Any, streaming: set[Any]) -> dict[object, _Place]:
    """By their step's token. Of a request's tasks, the newest in the user's code does its work.

    A streamed response may rightly wait for minutes, so its token is added to `streaming` instead.
    """
    tasks = sys.modules["asyncio"].all_tasks(loop)
    found: dict[object, _Place] = {}
    for task in sorted(tasks, key=lambda task: (len(task.get_name()), task.get_name())):
        # A task shows its context only from Python 3.12, but the collector always knows it.
        token = next(filter(None, map(_token_in, gc.get_referents(task))), None)
        frames, future = _awaited_frames(task) if token else [], getattr(task, "_fut_waiter", None)
        if any(frame.function.endswith("stream_response") for frame in frames):
            streaming.add(token)
        if frames and future and (token not in found or any(is_users_file(f.file) for f in frames)):
            found[token] = _Place(frames, future)
    return {token: place for token, place in found.items() if token not in streaming}


class StuckRequests(Adapter):
    def install(self, services: Services) -> None:
        self._services, self._steps = services, services.steps
        self._loops: dict[int, Any] = {}  # by thread
        self._watched: dict[int, _Watched] = {}  # by token
        self._streams: set[int] = set()
        self._count = 0
        services.steps.began.add(self._note_loop)

    def after_fork(self) -> None:
        self._loops, self._watched, self._count = {}, {}, 0
        self._steps.began.add(self._note_loop)

    def _note_loop(self, step: Step) -> None:
        """Only the first steps pay for this."""
        asyncio = sys.modules.get("asyncio")
        if loop := asyncio and asyncio._get_running_loop():
            self._loops[step.thread] = loop
        self._steps.began.include(self._note_loop, self._steps.count < FIRST_STEPS)

    def tick(self, is_once_a_second: bool) -> None:
        if not is_once_a_second or self._steps.ledger.lists.is_training:
            return
        self._streams &= self._steps.open.keys()
        others = (
            step for step in list(self._steps.open.values()) if step.token not in self._streams
        )
        steps = list(filter(self._is_late, itertools.islice(others, _MOST_WATCHED)))
        places = self._places(steps) if steps and not self._services.pauses.is_compiling else {}
        earlier, self._watched = self._watched, {}
        for step in (step for step in steps if step.token in places):
            watched, place = earlier.get(step.token), places[step.token]
            if watched and watched.place == place:
                watched.looks += 1
                self._tell_if_due(step, watched)
            else:
                watched = _Watched(place)
            self._watched[step.token] = watched
        if (count := sum(bool(w.told_at) for w in self._watched.values())) != self._count:
            self._count = count
            self._services.meters.add(schema.STUCK_REQUESTS, count)

    def _limit(self, step: Step) -> float:
        routes = self._steps.judge.routes
        route = routes.name_of(step)
        typical = routes.typical(route) or self._steps.sampler.typical
        return max(
            schema.LEAST_HANG, _TYPICAL_STEPS * typical / 1e9, 2 * routes.longest(route) / 1e9
        )

    def _is_late(self, step: Step) -> bool:
        """It is watched for a few looks before its limit. The courier tells of a lone thread."""
        is_among_others = step.thread in self._loops or self._steps.has_begun_since(step)
        return is_among_others and _age(step) > self._limit(step) - _LOOKS_WITHOUT_CHANGE

    def _places(self, steps: list[Step]) -> dict[int, _Place]:
        tops, places = sys._current_frames(), {}
        in_pool, tasks = dict(_pool_threads(tops)), dict[object, _Place]()
        for loop in {self._loops.get(step.thread) for step in steps} - {None}:
            with job_signals.suppress(RuntimeError):  # its set of tasks changed meanwhile
                tasks |= _tasks(loop, self._streams)
        for step in steps:
            if top := in_pool.get(step.token):
                places[step.token] = _Place(stack_below(top))
            elif step.token in tasks:
                places[step.token] = tasks[step.token]
            elif step.thread not in self._loops and (top := tops.get(step.thread)):
                places[step.token] = _Place(stack_below(top))
        return places

    def _tell_if_due(self, step: Step, watched: _Watched) -> None:
        age, (frames, future) = _age(step), watched.place
        routes = self._steps.judge.routes
        route = routes.name_of(step)
        is_known = routes.typical(route) if route else self._steps.count
        least = max(self._limit(step), _LEAST_AWAITED if future and not is_known else 0)
        if watched.looks < _LOOKS_WITHOUT_CHANGE or age < max(least, 4 * watched.told_at):
            return
        watched.told_at = age
        facts = {schema.STEP_NUMBER: step.number, schema.STEP_EPOCH: step.epoch}
        known = {**facts, schema.STUCK_FOR: round(age, 3), **stack_attributes(frames)}
        if route:
            known[schema.STEP_ROUTE] = route
        body = f"{schema.STEP} {step.number} has been stuck for {age:.0f} s, at {known[schema.STALL_LOCATION]}"
        step.keep()
        record = LogRecord(step.now(), body, known, step.trace_id, step.span_id)
        self._services.output.keep_records([record])


def _age(step: Step) -> float:
    return (step.now() - step.start_time) / 1e9
