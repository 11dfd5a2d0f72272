"""For your own tests: spans in memory, and assertions about what torch.compile did.

With pytest, the `torch_otel_spans` fixture is there as soon as torch-otel is installed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import api
from .compilation import Compilation
from .core import active

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    torch_otel_spans: Any

__all__ = [
    "CapturedSpans",
    "assert_no_graph_breaks",
    "assert_no_recompiles",
    "capture",
    "torch_otel_spans",
]


class CapturedSpans:
    """The spans that have ended so far. Reading them flushes first."""

    def __init__(self) -> None:
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        self.exporter = InMemorySpanExporter()

    @property
    def spans(self) -> list[ReadableSpan]:
        api.flush(60)
        return sorted(
            self.exporter.get_finished_spans(),
            key=lambda s: (s.start_time or 0, -(s.end_time or 0)),
        )

    def named(self, name: str) -> list[ReadableSpan]:
        """Spans with this name, or with this first word."""
        return [span for span in self.spans if name in (span.name, span.name.partition(" ")[0])]

    def tree(self, hide_compile_steps: bool = True) -> str:
        """Span names, indented under their parents and in order of start."""
        spans = self.spans
        known = {span.context.span_id for span in spans if span.context}
        children: dict[int | None, list[ReadableSpan]] = {}
        for span in spans:
            parent = span.parent.span_id if span.parent and span.parent.span_id in known else None
            children.setdefault(parent, []).append(span)

        def lines(parent: int | None, depth: int, in_compile: bool) -> Iterator[str]:
            for span in children.get(parent, ()):
                hidden = hide_compile_steps and in_compile and not span.name.startswith("torch.")
                if not hidden:
                    yield "  " * depth + span.name
                inside = in_compile or span.name.partition(" ")[0] == "torch.compile"
                yield from lines(
                    span.context and span.context.span_id, depth + (not hidden), inside
                )

        return "\n".join(lines(None, 0, False))


@contextlib.contextmanager
def capture(**options: Any) -> Iterator[CapturedSpans]:
    """Instrument for the length of the block, with spans kept in memory.

    `options` go to `instrument()`. Compiles from before the block are left out.
    """
    if active.session is not None:
        raise RuntimeError(
            "capture() needs torch-otel to be off; call torch_otel.uninstrument() first"
        )
    captured = CapturedSpans()
    api.instrument(span_exporter=captured.exporter, **options)
    try:
        if (compiles := api.active_compiles()) is None:
            raise RuntimeError("torch-otel did not start; is OTEL_SDK_DISABLED set?")
        api.flush(60)
        captured.exporter.clear()
        compiles.forget()
        yield captured
    finally:
        api.uninstrument()


@contextlib.contextmanager
def _compiles_in_block() -> Iterator[list[Compilation]]:
    with contextlib.nullcontext() if active.session else capture():
        assert active.session is not None
        subscribers, seen = active.session.services.compile_ended, list[Compilation]()
        subscribers.add(note := lambda ended: seen.append(ended.record))
        try:
            yield seen
        finally:
            subscribers.include(note, False)


@contextlib.contextmanager
def assert_no_recompiles() -> Iterator[None]:
    """Fail if a function is compiled again in the block. A first compile is allowed."""
    __tracebackhide__ = True
    with _compiles_in_block() as compiles:
        yield
    found = [
        f"{c.function} ({c.file}:{c.line}): {c.cause}: {c.cause_detail}"
        + (f"\n    Fix: {c.fix}" if c.fix else "")
        for c in compiles
        if c.recompile
    ]
    if found:
        raise AssertionError("\n  ".join([f"{len(found)} unexpected recompile(s):", *found]))


@contextlib.contextmanager
def assert_no_graph_breaks() -> Iterator[None]:
    """Fail if a compile in the block meets a graph break."""
    __tracebackhide__ = True
    with _compiles_in_block() as compiles:
        yield
    breaks = dict.fromkeys(found for compile in compiles for found in compile.graph_breaks)
    found = [
        f"{b.file}:{b.line}: {b.type}" + (f"\n    Hint: {b.hint}" if b.hint else "") for b in breaks
    ]
    if found:
        raise AssertionError("\n  ".join([f"{len(found)} unexpected graph break(s):", *found]))


def _spans_of_one_test() -> Iterator[CapturedSpans]:
    """Instruments torch for one test, and holds its spans in memory."""
    with capture() as captured:
        yield captured


@functools.cache
def __getattr__(name: str) -> Any:
    if name == "torch_otel_spans":  # on demand, because it needs pytest
        import pytest

        return pytest.fixture(_spans_of_one_test, name=name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
