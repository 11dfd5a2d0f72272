"""The courier as a span processor for any SDK `TracerProvider`."""

import os
import random
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import StatusCode

from . import credentials, env, folders, settings
from .client import CourierClient
from .descriptors import warn
from .job_signals import reraise_if_from_handler
from .records import SCOPE, Attributes, Link, SpanEvent, SpanRecord
from .values import clean_attributes, clean_text


class IndependentIdGenerator(IdGenerator):
    """Ids that neither follow nor disturb the `random` module, which training scripts seed."""

    _source = random.SystemRandom()

    def generate_span_id(self) -> int:
        return self._source.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return self._source.getrandbits(128) or 1

    def is_trace_id_random(self) -> bool:
        return True


class CourierSpanProcessor(SpanProcessor):
    """Hands span starts and ends to a child process, which delivers them whatever happens.

    `endpoint` and `protocol` default to the OTEL_EXPORTER_OTLP_* variables. `output_dir` writes
    OTLP JSON lines to a new folder under it, as well or instead.
    """

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        protocol: str | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        spool_dir: str | os.PathLike[str] | None = None,
        exit_timeout: float = settings.EXIT_TIMEOUT,
    ) -> None:
        for name, value, parse in (
            ("endpoint", endpoint, env.parse_url),
            ("protocol", protocol, env.parse_choice(*settings.PROTOCOLS)),
            ("exit_timeout", exit_timeout, env.parse_positive),
        ):
            try:
                if value is not None:
                    parse(str(value))
            except ValueError as error:
                reraise_if_from_handler()
                raise ValueError(f"{name} {error}") from None
        endpoints = settings.resolve_endpoints(endpoint, protocol, env.Environment())
        if not endpoints and output_dir is None:
            raise ValueError("give endpoint= or output_dir=, or set OTEL_EXPORTER_OTLP_ENDPOINT")
        run = folders.new_run_id()
        self.config = config = settings.CourierConfig(
            endpoints,
            None if output_dir is None else os.path.abspath(os.path.join(output_dir, run)),
            folders.new_spool_folder(os.fspath(spool_dir) if spool_dir else None, run),
            exit_timeout=exit_timeout,
        )
        self._courier = CourierClient(config, {})
        self._resource: object = None
        self._failed = False
        self._take_own: Callable[[SpanRecord], object] | None = None

    def share_with(
        self, take_own: Callable[[SpanRecord], object] | None, run_folder: str | None = None
    ) -> None:
        """For `instrument()`, which has a courier with the same destinations. None undoes it.

        That courier knows the job's stacks and totals, so torch-otel's own spans are handed to it.
        """
        self._take_own = take_own
        if run_folder and self.config.run_folder:
            self._courier.rename_run("", run_folder)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not (self._take_own and _is_our_own(span)) and (record := self._record(span)):
            self._courier.open_span(record)

    def on_end(self, span: ReadableSpan) -> None:
        if (record := self._record(span)) is None:
            return
        if (take_own := self._take_own) and _is_our_own(span):
            take_own(record)
        else:
            self._courier.end_spans([record], important=record.error is not None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._courier.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        self._courier.close()

    def _record(self, span: ReadableSpan) -> SpanRecord | None:
        if span.context is None or not span.context.trace_flags.sampled:
            return None
        try:
            if span.resource is not self._resource:
                self._resource = span.resource
                self._courier.set_resource(clean_attributes(span.resource.attributes))
            return _to_record(span)
        except Exception as error:
            reraise_if_from_handler()
            if not self._failed:
                self._failed = True
                warn(f"a span could not be read: {error!r}")
            return None


def _is_our_own(span: ReadableSpan) -> bool:
    return span.instrumentation_scope is not None and span.instrumentation_scope.name == SCOPE


def _event_attributes(attributes: Mapping[str, Any]) -> Attributes:
    masked = credentials.masked_values(attributes, ("exception.message", "exception.stacktrace"))
    return clean_attributes({**attributes, **masked})


def _to_record(span: ReadableSpan) -> SpanRecord:
    assert span.context is not None
    status = span.status
    failed = status.status_code is StatusCode.ERROR
    events = [
        SpanEvent(clean_text(str(e.name)), int(e.timestamp), _event_attributes(e.attributes or {}))
        for e in span.events
    ]
    links = [Link.to(link.context, clean_attributes(link.attributes or {})) for link in span.links]
    return SpanRecord(
        trace_id=span.context.trace_id,
        span_id=span.context.span_id,
        parent_id=span.parent.span_id if span.parent else 0,
        name=clean_text(str(span.name)),
        start=int(span.start_time or 0),
        end=int(span.end_time or 0),
        attributes=clean_attributes(span.attributes or {}),
        events=events,
        links=links,
        error=clean_text(credentials.masked(status.description or "")) if failed else None,
        kind=span.kind.value + 1,
        scope=clean_text(span.instrumentation_scope.name) if span.instrumentation_scope else "",
        scope_version=clean_text(getattr(span.instrumentation_scope, "version", None) or ""),
        has_remote_parent=bool(span.parent and span.parent.is_remote),
        ok=status.status_code is StatusCode.OK,
        trace_state=span.context.trace_state.to_header(),
    )
