"""`torch-otel doctor`: build the tap, trace a real compile, and try the endpoint."""

import argparse
import collections
import importlib.util
import os
import platform
import tempfile
from collections.abc import Iterator

from torch_otel_exporters.env import Environment
from torch_otel_exporters.otlp import transport
from torch_otel_exporters.otlp.transport import Verdict
from torch_otel_exporters.records import TRACES
from torch_otel_exporters.settings import Endpoint

from .. import api, safety, schema
from .._torch import device_self_test, process_facts, self_test
from .._torch.tap_build import TapBuild, TapUnavailable
from ..core import active
from ..core.output import output_plan
from ..core.output.options import Options
from ..core.recorder_manager import WITHOUT_THE_TAP
from . import device_checks
from .common import FAIL, NOTE, OK, Check, CommandError, configure

_BUILD_WAIT = 600
_TAP = "native tap (our C++ extension)"


def _check_tap() -> Check:
    try:
        build = TapBuild()
        build.start(retry=True)
        if build.load(_BUILD_WAIT) is None:
            return NOTE, f"{_TAP}: still being built"
    except (TapUnavailable, OSError) as error:
        return NOTE, f"{_TAP}: {error}. {WITHOUT_THE_TAP}"
    return OK, f"{_TAP}: {build.library}"


def _check_hooks(native: bool) -> Iterator[Check]:
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    with tempfile.TemporaryDirectory() as folder:
        api.instrument(
            span_exporter=exporter, output_dir=folder, native_tap=native, run_id="doctor"
        )
        session = active.session
        if session is None:
            yield FAIL, "instrument() did nothing; is OTEL_SDK_DISABLED set?"
            return
        self_test.compile_and_call()
        if api.flush(30):
            yield OK, "courier (the export process): wrote a run folder"
        else:
            yield FAIL, "courier (the export process): it did not answer"
        hooks = session.services.recorders.hooks
        status = session.services.patches.status | (hooks.patches.status if hooks else {})
        api.uninstrument()
    yield OK, f"hooks: {', '.join(name for name, problem in status.items() if not problem)}"
    yield from (
        (FAIL, f"hook for {name}: {problem}") for name, problem in status.items() if problem
    )
    seen = {span.name.partition(" ")[0] for span in exporter.get_finished_spans()}
    wanted = [schema.COMPILE, schema.GUARDS, schema.REGION, schema.PREGRAPH]
    if native:
        wanted.append(schema.LOOKUP)
    if missing := [name for name in wanted if name not in seen]:
        yield FAIL, f"a test compile gave no {', '.join(missing)}"
    else:
        yield OK, f"a test compile gave {', '.join(wanted)}"
    yield from ((FAIL, f"internal error in {where}") for where in safety.errors)


def _check_collectives(device_type: str | None) -> Iterator[Check]:
    try:
        backends, recorders = self_test.try_collective(device_type)
    except (RuntimeError, ValueError) as error:
        yield NOTE, f"collectives: a group of one rank could not be made ({error!s:.200})"
        return
    subject = f"collectives: the backend is {', '.join(sorted(backends)) or 'missing'}"
    if recorders:
        yield OK, f"{subject}, and the flight recorder is {' and '.join(recorders)}"
    else:
        yield (
            NOTE,
            f"{subject}, and no flight recorder sees it; TORCH_FR_BUFFER_SIZE=2000 turns one on",
        )
    if not device_type and (name := self_test.default_gpu_backend()):
        yield NOTE, f"on a GPU the backend would be {name}; `torch-otel doctor --device` tries it"


def _check_endpoint(signal: str, endpoint: Endpoint) -> Check:
    answer = transport.connect(signal, endpoint).send(b"")  # an empty request stores nothing
    subject = f"{signal} to {endpoint.address} ({endpoint.protocol})"
    if answer.verdict is Verdict.ACCEPTED:
        return OK, subject
    if answer.verdict is Verdict.UNSUPPORTED and signal != TRACES:
        return NOTE, f"{subject}: not taken there, so they will not be sent"
    return FAIL, f"{subject}: {answer.describe()}"


def _ignored_variables(options: Options, environment: Environment) -> list[str]:
    """The `OTEL_*` variables that are set, but that nothing reads when a session is planned."""
    output_plan.plan(options, collections.defaultdict(type(None)), environment, "doctor")
    output_plan.span_limits(environment)
    output_plan.given_resource(None, environment)
    used = environment.asked | {
        "OTEL_SDK_DISABLED",
        "OTEL_PYTHON_ID_GENERATOR",
        "OTEL_TRACES_SAMPLER",
        "OTEL_TRACES_SAMPLER_ARG",
    }
    return sorted(name for name in os.environ.keys() - used if name.startswith("OTEL_"))


def _checks(arguments: argparse.Namespace) -> Iterator[Check]:
    options, endpoints, environment = configure(arguments)
    tap = _check_tap() if options.native_tap else (NOTE, f"{_TAP}: turned off")
    self_test.load_torch()
    yield OK, f"torch {process_facts.version()} on Python {platform.python_version()}"
    if arguments.device:  # for a bug report, so without this machine's paths and addresses
        yield (OK, f"{_TAP}: built") if tap[0] == OK else tap
        yield from device_checks.checks()
        if device_type := device_self_test.available_type():
            yield from _check_collectives(device_type)
        return
    yield tap
    yield from _check_hooks(native=tap[0] == OK)
    yield from _check_collectives(None)
    yield from (_check_endpoint(signal, endpoint) for signal, endpoint in endpoints.items())
    if ignored := _ignored_variables(options, environment):
        yield NOTE, f"set, but of no effect on torch-otel: {', '.join(ignored)}"
    if not endpoints:
        yield NOTE, "no endpoint is set, so runs go to a folder"


def main(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise CommandError("torch is not installed")
    failed = False
    if arguments.device:
        print("Paste this block into a bug report:\n\n```text", flush=True)
    for verdict, text in _checks(arguments):
        print(f"{verdict:<5} {safety.printable(text)}", flush=True)
        failed |= verdict == FAIL
    if arguments.device:
        print("```")
    return int(failed)
