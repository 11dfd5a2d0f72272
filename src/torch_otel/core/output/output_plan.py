"""Decides where telemetry goes, from the arguments, the environment and the app's providers."""

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry import trace

from torch_otel_exporters import env, folders, job_signals, settings
from torch_otel_exporters.env import Environment
from torch_otel_exporters.records import TRACES, Attributes
from torch_otel_exporters.settings import MEGABYTE, CourierConfig

from ... import cgroups, launch, schema
from ..tracing.span import Limits
from . import app_provider
from .options import DEFAULT_FOLDER, Options

REPORTER = "torch_otel.reporting.for_backends.reporter:Reporter"  # only the courier imports it
_METHODS = {
    "tracer_provider": "get_tracer",
    "meter_provider": "get_meter",
    "span_exporter": "export",
}


class OutputPlan(NamedTuple):
    """Every destination of one session. None stands for one that is not used."""

    courier: CourierConfig | None
    tracer_provider: Any  # the app's
    meter_provider: Any
    span_exporter: Any
    is_default: bool  # nothing was configured
    # The provider's `CourierSpanProcessor`, if our courier has all of its destinations.
    shared_processor: Any = None


def check_objects(arguments: Mapping[str, Any]) -> None:
    for name, method in _METHODS.items():
        given = arguments[name]
        if given is not None and (
            isinstance(given, type) or not callable(getattr(given, method, None))
        ):
            raise TypeError(f"{name} must be an object with a {method}() method, not {given!r:.60}")
    if arguments["tracer_provider"] is not None and arguments["span_exporter"] is not None:
        raise ValueError("give tracer_provider or span_exporter; add the exporter to the provider")


def _global_providers() -> tuple[Any, Any]:
    """The app's tracer and meter providers, where it has set them."""
    tracers = trace.get_tracer_provider()
    if isinstance(tracers, (trace.ProxyTracerProvider, trace.NoOpTracerProvider)):
        return None, None
    metrics = sys.modules.get("opentelemetry.metrics")
    meters = metrics.get_meter_provider() if metrics else None
    return tracers, meters if hasattr(meters, "force_flush") else None


def plan(
    options: Options, arguments: Mapping[str, Any], environment: Environment, run_id: str
) -> OutputPlan:
    tracers, meters, exporter = (arguments[name] for name in _METHODS)
    named = any(arguments[name] is not None for name in ("endpoint", "output_dir", "span_exporter"))
    if tracers is None and not named:
        tracers, global_meters = _global_providers()
        meters = meters or global_meters
    endpoints, follows_app = {}, tracers is not None and arguments["endpoint"] is None
    if follows_app:
        endpoints = app_provider.endpoints(tracers, environment)
    elif arguments["endpoint"] is not None or exporter is None:
        endpoints = settings.resolve_endpoints(options.endpoint, options.protocol, environment)
    chosen = settings.exporters_named(TRACES, environment)
    elsewhere = tracers is not None or exporter is not None
    if "console" in chosen and not elsewhere and not named:
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        exporter, elsewhere = ConsoleSpanExporter(), True
    environment.get("OTEL_TRACES_EXPORTER", str if elsewhere else _check_exporters, "")
    is_default = not (elsewhere or options.output_dir or TRACES in endpoints or "none" in chosen)
    started = launch.current(os.environ)  # Ray's workers, for one, change their folder
    default = os.path.join(started.folder if started else "", DEFAULT_FOLDER)
    folder = None if is_default else options.output_dir
    with job_signals.suppress(FileNotFoundError):  # the working folder has been deleted
        folder = os.path.abspath(default) if is_default else folder
    processor = app_provider.courier_processor(tracers) if follows_app else None
    if its_folder := processor and processor.config.run_folder:
        folder = folder or os.path.dirname(its_folder)
        processor = processor if os.path.abspath(folder) == os.path.dirname(its_folder) else None
    courier = None
    if folder or endpoints:
        interval = environment.get("OTEL_METRIC_EXPORT_INTERVAL", env.parse_positive, 60_000.0)
        wants_traces = environment.text("OTEL_TRACES_SAMPLER").lower() != "always_off"
        wants_traces &= not app_provider.samples_nothing(tracers)
        courier = CourierConfig(
            endpoints=endpoints,
            run_folder=folder and os.path.join(folder, folders.folder_name(run_id)),
            spool_folder=folders.new_spool_folder(options.spool_dir, run_id),
            spool_bytes=int(options.spool_mb * MEGABYTE),
            run_folder_bytes=int(options.output_mb * MEGABYTE),
            exit_timeout=options.exit_timeout,
            metric_interval=interval / 1000,
            app_sends_spans=follows_app and not processor,
            app_sends_metrics=follows_app and meters is not None,
            listener=REPORTER if TRACES in endpoints and wants_traces else None,
        )
    return OutputPlan(courier, tracers, meters, exporter, is_default, processor)


def _check_exporters(text: str) -> str:
    if not set(text.lower().replace(",", " ").split()) <= {"otlp", "console", "none"}:
        raise ValueError("may name otlp, console or none; pass any other as span_exporter=")
    return text


def span_limits(environment: Environment) -> Limits:
    def parse(text: str) -> int:
        if not text.isdecimal():
            raise ValueError("must be a whole number")
        return int(text)

    def limit(name: str, default: int) -> int:
        general = environment.get(f"OTEL_{name}_LIMIT", parse, default)
        return environment.get(f"OTEL_SPAN_{name}_LIMIT", parse, general)

    names = ("ATTRIBUTE_VALUE_LENGTH", "ATTRIBUTE_COUNT", "EVENT_COUNT", "LINK_COUNT")
    return Limits(*map(limit, names, Limits()))


def base_resource() -> Attributes:
    script = os.path.basename(sys.argv[0] if sys.argv else "").removesuffix(".py")
    if script == "__main__":
        script = os.path.basename(os.path.dirname(sys.argv[0]))
    return {
        schema.SERVICE: script if script and not script.startswith("-") else "python",
        schema.HOST: os.uname().nodename,
        schema.CPUS: cgroups.usable_cpus(),
        schema.PYTHON_VERSION: sys.version.partition(" ")[0],
        "telemetry.sdk.name": "torch-otel",
        "telemetry.sdk.version": schema.VERSION,
        "telemetry.sdk.language": "python",
    }


def given_resource(service_name: str | None, environment: Environment) -> Attributes:
    """The user's own attributes, which win over ours. Those that we know as numbers become such."""
    numbers = {entry.name for entry in schema.SECTIONS["Resource"] if entry.kind == "int"}
    return {
        key: int(value) if key in numbers else value
        for key, value in environment.resource(service_name, "").items()
        if (value.isdecimal() if key in numbers else value or key != schema.SERVICE)
    }
