"""Reduces a sampled stack to what a finding can use: the activity, the user's lines, and one call."""

import functools
import re
from typing import NamedTuple

from ..._torch import stack_marks
from ...core.stack_text import Frame
from ...user_code import OUR_FOLDER, is_users_file
from .source_lines import Work, is_host_package, line_at

_MOST_FRAMES = 12
# Whatever runs inside one of these is part of it. Of the other activities, the innermost counts.
_ENCLOSING = {"input", "checkpoint", "weights", "process_group", "profiler", "backward"}
_TO_MODULE = re.compile(r"^.*(?:-packages|/lib/python3[\d.]*t?)/|(?:/__init__)?\.py$")
_MAY_BLOCK = re.compile(r"(?i)\.(wait\w*|acquire|join|result|get|recv\w*|poll|select|barrier)\b")


class Site(NamedTuple):
    """Where a thread was. Samples with the same site are added up."""

    activity: str  # a phase, a category of steps, a part of the start-up, or `idle`
    frames: tuple[Frame, ...]  # in the user's own code, outermost first
    call: str  # what the innermost of those was calling
    deeper_call: str  # where a library's own Python then was, if that says more
    work: Work
    uncompiled: tuple[Frame, ...] = ()  # in a compiled function's call, and outside its graphs

    @property
    def location(self) -> str | None:
        return f"{self.frames[-1].file}:{self.frames[-1].line}" if self.frames else None

    @property
    def waits_for_device(self) -> bool:
        return self.call.endswith((".item", ".tolist", ".cpu", ".synchronize"))

    @property
    def collects_garbage(self) -> bool:
        return "gc.collect" in self.call

    def is_host_work(self, has_device: bool) -> bool:
        """Python code of the program's own, which cannot be a wait for a peer or for a device."""
        most = Work.PYTHON if has_device else Work.PYTHON_OR_WAIT
        is_own = self.activity in ("other", "forward", "optimizer") and self.work <= most
        return is_own and not _MAY_BLOCK.search(f"{self.call} {self.deeper_call}")

    @property
    def may_wait_for_device(self) -> bool:
        is_accounted_for = self.activity in ("input", "checkpoint", "compile")
        return self.work is not Work.PYTHON and not is_accounted_for


@functools.lru_cache(maxsize=4096)
def _module(file: str) -> str:
    return _TO_MODULE.sub("", file).removeprefix("<frozen ").removesuffix(">").replace("/", ".")


def _package(frame: Frame) -> str:
    return _module(frame.file).partition(".")[0]


def _name(frame: Frame) -> str:
    return f"{_module(frame.file)}.{frame.function}"


def _activity(marks: list[str]) -> str:
    if "compile" in marks:
        return "compile"
    activity = "other"
    for mark in marks:
        if mark in _ENCLOSING:
            return mark
        if mark == stack_marks.CLOSURE:
            activity = "other"
        elif mark and mark != "idle":
            activity = mark
    return "idle" if marks[-2:] == ["idle", ""] else activity


def _beneath(activity: str, frames: list[Frame]) -> tuple[str, str, Work]:
    """A site's call, deeper call and work, from the frames below the user's innermost one."""
    named = [f for f in frames if not stack_marks.only_passes_a_call_on(f.file)] or frames
    if activity == "input":  # one transform or dataset, rather than what composes them
        steps = (
            f
            for f in reversed(named)
            if f.function.endswith(("forward", "__call__", "__getitem__"))
        )
        return _name(next(steps, named[0])), "", Work.UNKNOWN
    if stack_marks.ANOMALY_MODE in map(_name, frames):
        return stack_marks.ANOMALY_MODE, "", Work.TENSORS
    is_host_code = is_host_package(_package(frames[0]))
    if (
        stack_marks.works_on_tensors(frames[0].file)
        or (activity != "other" and not is_host_code)
        or any(stack_marks.mark_of(f.file, f.function) in ("forward", "backward") for f in frames)
    ):
        return _name(named[0]), "", Work.TENSORS
    last_package = next(frame for frame in named if _package(frame) == _package(named[-1]))
    deeper = last_package if last_package is not named[0] else named[-1]
    is_in_torch = stack_marks.works_on_tensors(frames[-1].file)
    work = Work.PYTHON if is_host_code and not is_in_torch else Work.PYTHON_OR_WAIT
    return _name(named[0]), "" if is_host_code or deeper is named[0] else _name(deeper), work


def _outside_graphs(frames: list[Frame]) -> tuple[Frame, ...]:
    start = stack_marks.compiled_part(frames)
    called = [] if start is None else frames[start:]
    return tuple(frame for frame in called if _package(frame) != "torch")[-_MOST_FRAMES:]


def site_of(stack: tuple[Frame, ...], is_worker: bool) -> Site | None:
    """None for a stack that says nothing, such as one that changed while it was read."""
    if not stack or not all(
        frame.file.isprintable() and frame.function.isprintable() for frame in stack
    ):
        return None
    frames = [frame for frame in stack if not frame.file.startswith(OUR_FOLDER)]
    marks = [stack_marks.mark_of(frame.file, frame.function) for frame in frames]
    if is_worker:  # a forked one still has the frames of its parent
        if stack_marks.WORKER_LOOP not in marks:
            return None
        first = marks.index(stack_marks.WORKER_LOOP) + 1
        frames, marks = frames[first:], marks[first:]
    own = [index for index, frame in enumerate(frames) if is_users_file(frame.file)]
    activity = _activity(marks)
    if is_worker:
        activity = "input" if own or "input" in marks else "idle"
    lines: dict[tuple[str, int], Frame] = {}  # a comprehension repeats its line
    for index in own:
        lines.setdefault(frames[index][:2], frames[index])
    chain = tuple(lines.values())[-_MOST_FRAMES:]
    uncompiled = () if is_worker or activity == "compile" else _outside_graphs(frames)
    if beneath := frames[own[-1] + 1 if own else 0 :]:
        ends = beneath[0].file, beneath[-1].file
        if activity == "other" and any(file.endswith("/asyncio/runners.py") for file in ends):
            activity = "idle"  # the event loop runs, and none of the user's tasks does
        return Site(activity, chain, *_beneath(activity, beneath), uncompiled)
    line = line_at(*frames[-1][:2]) if own else None
    return line and Site(activity, chain, line.calls, "", line.work, uncompiled)
