"""Starts and stops Kineto, and notices when someone else does."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from torch_otel_exporters import job_signals

from .importing import when_imported
from .patches import Patches

_MAX_STACK = 12
_long_ranges: dict[object, Any] = {}
_latest_is_ours = False


is_recording: Callable[[], object] = bool  # false, until torch is imported


def _find_profiler_flag() -> None:
    """Every step asks, so this is a built-in function's work."""
    global is_recording
    names = vars(sys.modules["torch.autograd.profiler"])
    is_recording = functools.partial(names.get, "_is_profiler_enabled")


when_imported("torch", _find_profiler_flag)


def users_profiler() -> str | None:
    """`on` or `with_stack`, while a profiler that we did not start is recording."""
    if _latest_is_ours or not is_recording():
        return None
    return "on" if sys.getprofile() is None else "with_stack"


def is_in_backward() -> bool:
    """Autograd restores the thread's state afterwards, which would lose a profiler or revive one."""
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._current_graph_task_id() != -1


def open_range(name: str) -> Any:
    """A range that a running profiler shows, and that the tap does not report a second time."""
    import torch

    opened = torch._C._profiler._RecordFunctionFast(name)
    opened.__enter__()
    return opened


def open_long_range(name: str) -> object:
    """A range that may last longer than its profiler. Returns a key for `close_long_range`.

    If it ended during a later profiler, torch (2.13) would write to the first one's freed events.
    So every such range is closed just before any profiler stops.
    """
    key = object()
    _long_ranges[key] = open_range(name)
    return key


def close_long_range(key: object) -> None:
    if opened := _long_ranges.pop(key, None):
        # Torch objects if the range's own thread had no profiler, and this one has.
        with job_signals.suppress(RuntimeError):
            opened.__exit__(None, None, None)


def close_long_ranges() -> None:
    for key in reversed(list(_long_ranges)):
        close_long_range(key)


def start(record_shapes: bool, device_type: str | None) -> Any:
    global _latest_is_ours
    import torch

    activity = torch.profiler.ProfilerActivity
    activities = [activity.CPU]
    on_device = device_type and getattr(activity, device_type.upper(), activity.PrivateUse1)
    if on_device in torch.profiler.supported_activities():
        activities.append(on_device)
    profiler = torch.profiler.profile(activities=activities, record_shapes=record_shapes)
    # Kineto starts threads. What the first start imports takes seconds, too long to hold signals.
    importlib.import_module("torch._inductor.config")
    try:
        job_signals.with_signals_blocked(profiler.start)
    except BaseException:
        if torch.autograd._profiler_enabled():  # left running, it crashes the process at exit
            profiler.stop()
        raise
    _latest_is_ours = True
    return profiler


def release_kineto(profiler: Any) -> None:
    """End the Kineto session of a profiler on another thread, so that this thread can have one.

    Kineto has one session for the process. Asked for a second, torch 2.8 raises. It lets only a
    thread with a profiler of its own end the first, so this thread gets one for a moment.
    """
    import torch

    torch.autograd._enable_profiler(
        profiler.profiler.config(), {torch.profiler.ProfilerActivity.CPU}
    )
    torch.autograd._disable_profiler()


def pause(profiler: Any, kineto_too: bool = False) -> None:
    """Stop collecting this thread's operators, and perhaps the device's activity."""
    import torch

    activities = profiler.activities if kineto_too else [torch.profiler.ProfilerActivity.CPU]
    profiler.toggle_collection_dynamic(False, list(activities))


def leave_behind(profiler: Any) -> None:
    """In a forked child, which would otherwise go on recording for the rest of its life."""
    import torch

    if torch.autograd._profiler_enabled():
        pause(profiler)
    declare_stopped()


def declare_stopped() -> None:
    """For a profiler that no thread is left to stop."""
    import torch

    torch.autograd.profiler._set_is_profiler_enabled(False)


def discard(profiler: Any) -> None:
    """Stop a profiler whose Kineto session was taken over, and ended, by another thread's."""
    # Torch 2.8 to 2.14 crash when they stop Kineto without a session, so it gets a new one.
    profiler.profiler._prepare_trace()
    profiler.stop()


def _has_trace_handler() -> bool:
    frame: Any = sys._getframe(1)
    for _ in range(_MAX_STACK):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == "torch.profiler.profiler":
            return getattr(frame.f_locals.get("self"), "on_trace_ready", None) is not None
        frame = frame.f_back
    return False


def watch(
    patches: Patches,
    preparing: Callable[[], object],
    starting: Callable[[bool], object],
    stopped: Callable[[], object],
) -> None:
    """Report every profiler's life, ours too. `starting` is told if it has an `on_trace_ready`."""
    import torch

    def prepared(*_: Any, **kw: Any) -> None:
        global _latest_is_ours
        _latest_is_ours = False
        preparing()

    module = torch.autograd.profiler
    with patches.feature("profile windows"):
        patches.observe(module, "_prepare_profiler", prepared)
        patches.observe(module, "_run_on_profiler_start", lambda: starting(_has_trace_handler()))
        patches.observe(module, "_disable_profiler", close_long_ranges)
        patches.observe(module, "_run_on_profiler_stop", after=lambda *_: stopped())
