"""Gives spans their ids and their place in a trace, and hands them to the sink."""

from __future__ import annotations

import collections
import itertools
import os
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from torch_otel_exporters import credentials, job_signals
from torch_otel_exporters.records import Attributes, Link, SpanRecord
from torch_otel_exporters.values import clean_attributes, is_builtin

from ... import safety, schema
from ..._torch import untraced
from .context import NO_CONTEXT, SPAN_KEY
from .sinks import Sink
from .span import Anchor, Limits, Span, SpanQuota

_FOREIGN_TRACES = 1024


class Tracer:
    """Makes spans without the SDK, and keeps each trace within `max_spans`.

    `start` gives a live span, which can be a parent and is reported if the process dies.
    `emit` takes records of things that are already over, which costs far less.
    """

    def __init__(
        self,
        sink: Sink,
        max_spans: int = 0,
        capture_values: bool = True,
        limits: Limits | None = None,
        root_links: tuple[Link, ...] = (),
        capture_text: bool = False,
    ) -> None:
        self.max_spans = max_spans or sys.maxsize
        self.capture_values = capture_values
        self.capture_text = capture_values and capture_text
        self.limits = limits or Limits()
        self.root_links = root_links
        # Blocks that could not be ended when they were left, with the time.
        self.unfinished: collections.deque[tuple[Any, int]] = collections.deque()
        self._sink = sink
        self._open: dict[int, Span] = {}
        self._foreign_quotas: dict[int, SpanQuota] = {}
        # Never the `random` module's stream, which the job seeds and depends on.
        self._random = random.Random(os.urandom(16))
        self.random_bits = self._random.getrandbits

    def use(self, sink: Sink) -> None:
        """Spans that are open still end in the sink that they began in."""
        self._sink = sink

    def gather(self, is_on: bool) -> None:
        """While this is on, the sink may collect this thread's spans, to pass them on together."""
        self._sink.gather(is_on)

    def after_fork(self) -> None:
        """Spans that the parent opened are the parent's to end."""
        self._random.seed(os.urandom(16))
        self._open = {}

    def new_span_id(self) -> int:
        return self.random_bits(64) or 1

    def new_trace(self, trace_id: int = 0, spans: int = 0) -> Anchor:
        return Anchor(trace_id or self.random_bits(128) or 1, 0, SpanQuota(spans or self.max_spans))

    def clean(self, attributes: Mapping[str, Any]) -> Attributes:
        # Under a tracer, reading a tensor would add operators to the user's graph.
        if not all(map(is_builtin, attributes.values())) and untraced.is_tracing():
            attributes = {key: value for key, value in attributes.items() if is_builtin(value)}
        if quoting := schema.QUOTING & attributes.keys():
            attributes = {**attributes, **credentials.masked_values(attributes, quoting)}
        cleaned = clean_attributes(attributes, self.limits.text)
        if not self.capture_values:
            cleaned = {key: value for key, value in cleaned.items() if key not in schema.PRIVATE}
        if len(cleaned) > self.limits.attributes:
            cleaned = dict(itertools.islice(cleaned.items(), self.limits.attributes))
        return cleaned

    def anchor(self, parent: trace.Span | None) -> Anchor | None:
        """What a child of `parent` inherits. A step that was not to be exported now is."""
        if parent is None:
            return None
        if getattr(parent, "tracer", None) is self:
            own: Span = parent  # type: ignore[assignment]
            own.keep()
            if own.placed:
                return own.anchor
        found = parent.get_span_context()
        if not found.is_valid:
            return None
        quotas = self._foreign_quotas
        if found.trace_id not in quotas and len(quotas) >= _FOREIGN_TRACES:
            quotas = self._foreign_quotas = dict(list(quotas.items())[_FOREIGN_TRACES // 2 :])
        quota = quotas.setdefault(found.trace_id, SpanQuota(self.max_spans))
        inherited = found.trace_flags, found.trace_state, found.is_remote
        return Anchor(found.trace_id, found.span_id, quota, *inherited)

    def start(
        self,
        name: str,
        parent: trace.Span | None,
        start: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        *,
        important: bool = False,
        reserve: int = 1,
    ) -> Span:
        span = Span(self, name, start, self.clean(attributes) if attributes else {}, important)
        self.place(span, parent, NO_CONTEXT, reserve)
        span.announce()
        return span

    def place(
        self,
        span: Span,
        parent: trace.Span | None,
        context: Context,
        reserve: int = 1,
        own_trace: Anchor | None = None,
    ) -> None:
        """Put a span under its parent. `context` has the baggage that an SDK's processors read.

        It starts a trace of its own, with a link, if the parent's has fewer than `reserve` spans
        left, or if it is important and the parent is not sampled.
        """
        anchor = self.anchor(parent)
        links: tuple[Link, ...] = ()
        if anchor and (anchor.quota.left < reserve if anchor.sampled else span.important):
            links, anchor = (Link(anchor.trace_id, anchor.span_id),), None
        if anchor is None:
            links, anchor, parent = links + self.root_links, own_trace or self.new_trace(), None
        if context.get(SPAN_KEY) is not parent:
            context = Context({**context, SPAN_KEY: parent})
        span.place(anchor, links, self._sink, context)
        self._open[id(span)] = span

    def is_open(self, span: Span) -> bool:
        return id(span) in self._open

    def forget(self, span: Span) -> None:
        self._open.pop(id(span), None)

    def emit(
        self, records: Sequence[SpanRecord], important: bool = False, context: Context | None = None
    ) -> None:
        """Export spans that are over. Parents come before their children."""
        if records:
            self._sink.emit(records, important, context)

    def end_unfinished(self) -> None:
        with job_signals.suppress(IndexError):
            while True:
                block, end = self.unfinished.popleft()
                safety.shielded(block.finish)(end)

    def close(self, end_open_spans: bool) -> None:
        """After a failure, open spans are left to the courier, which reports them as interrupted."""
        for span in reversed(list(self._open.values())) if end_open_spans else ():
            span.set_attribute(schema.UNFINISHED, True)
            span.end()
        self._open, self._sink = {}, Sink()
