"""Turning torch-otel on and off."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch_otel_exporters import standard_library

from . import launch, safety
from ._torch import untraced
from .core import active

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import TracerProvider

    from .adapters.compile.adapter import Compiles
    from .adapters.profile.adapter import Profiles
    from .compilation import Compilation

_DESTINATIONS = (
    "endpoint",
    "output_dir",
    "run_id",
    "tracer_provider",
    "meter_provider",
    "span_exporter",
)
_lock = threading.RLock()
_earlier_compilations: list[Compilation] = []
_run_folder: str | None = None
_handler_exists = _is_automatic = _has_failed_to_start = False


@untraced.mark
def instrument(
    *,
    service_name: str | None = None,
    endpoint: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    run_id: str | None = None,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    span_exporter: SpanExporter | None = None,
    protocol: str | None = None,
    capture_values: bool | None = None,
    capture_text: bool | None = None,
    span_budget: float | None = None,
    max_spans: int | None = None,
    detail_ranks: int | None = None,
    max_compilations: int | None = None,
    auto_steps: bool | None = None,
    device_time: bool | None = None,
    sample_stacks: bool | None = None,
    native_tap: bool | None = None,
    tap_wait: float | None = None,
    profile_every: int | None = None,
    profile_slow_steps: bool | None = None,
    profile_steps: int | None = None,
    profile_seconds: float | None = None,
    exit_timeout: float | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    spool_mb: float | None = None,
    output_mb: float | None = None,
) -> None:
    """Put torch.compile on OpenTelemetry traces. A second call changes nothing.

    An option left at None comes from its TORCH_OTEL_* variable, or has its default; see
    docs/configuration.md. A bad argument raises TypeError or ValueError. Nothing else raises.
    """
    arguments = dict(locals())
    with _lock, standard_library.preferred():
        _start(arguments)


def _start(arguments: dict[str, Any]) -> None:
    global _has_failed_to_start
    from torch_otel_exporters.env import Environment, parse_flag

    from .adapters.installed import ADAPTERS
    from .core.output.options import Options
    from .core.output.output_plan import check_objects
    from .core.session import Session

    if os.environ.get(launch.TRIAL):  # `tune` has chosen where a trial's telemetry goes
        arguments = arguments | dict.fromkeys(_DESTINATIONS)
    environment = Environment()
    options = Options.resolve(arguments, environment)
    check_objects(arguments)
    has_arguments = any(value is not None for value in arguments.values())
    if has_arguments and _is_automatic:
        _stop(at_exit=False)
    if active.session is not None:
        if has_arguments and arguments != active.session.arguments:
            safety.say_once("already instrumented; call uninstrument() first to change options")
        return
    if environment.get("OTEL_SDK_DISABLED", parse_flag, False):
        return
    session = safety.shielded(Session)(options, arguments, environment)
    _has_failed_to_start = session is None
    if session:
        active.replace(session)
        atexit.register(_stop, at_exit=True)
        session.start(ADAPTERS)
        if _handler_exists and (profiles := _profiles()):
            profiles.windows.expect_handler()


def instrument_until_asked(**providers: Any) -> None:
    """For launchers: a later `instrument()` with arguments, in the program itself, takes over."""
    global _is_automatic
    with _lock:
        if active.session is None:
            instrument(**providers)
            _is_automatic = True


@untraced.mark
def uninstrument() -> None:
    """Flush, and give torch every original back."""
    _stop(at_exit=False)


def _stop(at_exit: bool) -> None:
    global _is_automatic, _run_folder
    with _lock:
        _is_automatic = False
        compiles, session = active_compiles(), active.replace(None)
        if session is not None:
            atexit.unregister(_stop)
            session.stop(at_exit)
            _run_folder = session.services.output.run_folder
            _earlier_compilations[:] = compiles.records() if compiles else []


@untraced.mark
def flush(timeout: float = 5.0) -> bool:
    """Deliver every span that has ended. True only if nothing was lost or is still waiting."""
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout >= 0:
        raise ValueError("timeout must be a number of seconds, at least 0")
    session = active.session
    return bool(session.flush(timeout)) if session else not _has_failed_to_start


@untraced.mark
def compilations() -> list[Compilation]:
    """The latest compiles, oldest first; `max_compilations` says how many are kept."""
    compiles = active_compiles()
    return compiles.records() if compiles else list(_earlier_compilations)


@untraced.mark
def mark_warm() -> None:
    """Declare warm-up over: later compiles carry `torch.compile.after_warmup`."""
    if compiles := active_compiles():
        compiles.mark_warm()


def trace_handler(save_to: str | os.PathLike[str] | None = None) -> Callable[[Any], None]:
    """An `on_trace_ready` for your own `torch.profiler.profile`, whose events become spans.

    Torch writes a trace only once. To have the file too, name a folder in `save_to`.
    """
    global _handler_exists
    folder = None if save_to is None else os.fspath(save_to)
    _handler_exists = True
    if profiles := _profiles():
        profiles.windows.expect_handler()

    @untraced.mark
    def on_trace_ready(profiler: Any) -> None:
        saved = None
        if folder is not None:
            os.makedirs(folder, exist_ok=True)
            saved = os.path.join(folder, f"{os.getpid()}.{time.time_ns()}.pt.trace.json")
            profiler.export_chrome_trace(saved)
        if profiles := _profiles():
            profiles.windows.adopt(profiler, saved)

    return on_trace_ready


def run_folder() -> str | None:
    """The run folder of the latest session, even if that has ended."""
    session = active.session
    return session.services.output.run_folder if session else _run_folder


def active_compiles() -> Compiles | None:
    if (session := active.session) is None:
        return None  # before the import, which an idle program should not pay for
    from .adapters.compile.adapter import Compiles

    return session.adapter(Compiles)


def _profiles() -> Profiles | None:
    if (session := active.session) is None:
        return None
    from .adapters.profile.adapter import Profiles

    return session.adapter(Profiles)


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
