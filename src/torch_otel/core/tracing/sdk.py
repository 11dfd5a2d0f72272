"""The parts that need the OpenTelemetry SDK, which is loaded only when one of them is used."""

import functools
import os
from collections.abc import Sequence
from signal import SIG_BLOCK, SIG_SETMASK, pthread_sigmask, valid_signals
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator, RandomIdGenerator

from torch_otel_exporters import job_signals
from torch_otel_exporters.processor import IndependentIdGenerator
from torch_otel_exporters.records import SCOPE, VERSION, Attributes

from ... import safety
from .sdk_sinks import SamplerSink, wanted_ids
from .sinks import Sink

_QUEUE_SIZE = 1 << 17


class _WantedIds(IdGenerator):
    """The ids that our tracer has chosen, so that the steps of all ranks meet in one trace."""

    def generate_trace_id(self) -> int:
        return int(wanted_ids.record.trace_id)

    def generate_span_id(self) -> int:
        return int(wanted_ids.record.span_id)


class _Borrowed(SpanExporter):
    """The user's exporter: we note its failures, and leave shutting it down to them."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self.failures = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.failures += 1
        result = self._exporter.export(spans)
        self.failures -= result is not SpanExportResult.FAILURE
        return result

    def take_failures(self) -> int:
        failures, self.failures = self.failures, 0
        return failures

    def shutdown(self) -> None:
        pass


def _batch_processor(exporter: SpanExporter) -> BatchSpanProcessor:
    """One whose thread takes no signal, also when the SDK starts it again in a forked child."""
    make = functools.partial(BatchSpanProcessor, exporter, max_queue_size=_QUEUE_SIZE)
    masks: list[Any] = []
    # Fork hooks run in the order of their registration, so these two enclose the SDK's.
    os.register_at_fork(
        after_in_child=lambda: masks.append(pthread_sigmask(SIG_BLOCK, valid_signals()))
    )
    try:
        return job_signals.with_signals_blocked(make)
    finally:
        os.register_at_fork(after_in_child=lambda: pthread_sigmask(SIG_SETMASK, masks.pop()))


class ExporterProvider(TracerProvider):
    """Our own provider, for `span_exporter=`."""

    def __init__(self, exporter: SpanExporter, resource: Attributes) -> None:
        super().__init__(
            resource=Resource(resource), id_generator=_WantedIds(), shutdown_on_exit=False
        )
        self._borrowed = _Borrowed(exporter)
        self.add_span_processor(_batch_processor(self._borrowed))

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        flushed = super().force_flush(timeout_millis)
        return not self._borrowed.take_failures() and flushed


def configured_sampler(next_sink: Sink) -> Sink:
    """The sampler that OTEL_TRACES_SAMPLER names. A compile passes any but `always_off`."""
    sampler = TracerProvider(resource=Resource({}), shutdown_on_exit=False).sampler
    return SamplerSink(sampler, sampler is not sampling.ALWAYS_OFF, next_sink)


def tracer_with_own_ids(provider: Any) -> Any:
    """Our tracer in the provider. It never draws from `random`, which each compile rewinds."""
    tracer = provider.get_tracer(SCOPE, VERSION)
    if type(getattr(tracer, "id_generator", None)) is RandomIdGenerator:
        tracer.id_generator = IndependentIdGenerator()
    if type(getattr(provider, "id_generator", None)) is RandomIdGenerator:
        safety.say_once(
            "your TracerProvider draws ids from `random`. Seeding it makes your own spans' ids "
            "repeat between processes, and so does a compile for the spans that begin during it. "
            "Ours are not affected. Give it id_generator=torch_otel_exporters.IndependentIdGenerator(), "
            "or under opentelemetry-instrument set OTEL_PYTHON_ID_GENERATOR=torch_otel"
        )
    return tracer
