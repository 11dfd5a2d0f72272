"""A span that is the current one for the length of a `with` block."""

from time import monotonic_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from torch_otel_exporters import job_signals

from ..._torch import profiler
from . import context
from .context import SPAN_KEY
from .span import Span


class Block(Span):
    """The base of `span()` and `step()`. Blocks in generators can be left in any order."""

    __slots__ = (
        "_context_token",
        "clock_offset",
        "ended",
        "parent",
        "span_id",
        "start_time",
        "tracer",
    )
    parent: trace.Span | None
    _context_token: Any
    end_time: int  # 0 until the block has been left
    # Set if this block was left while a later one was open, which must not return into it.
    context_after_leaving: Context | None = None
    _profiler_range: Any = None

    def enter(self, inner_context: Context) -> None:
        self._context_token = context.attach(inner_context)
        if profiler.is_recording():
            self._profiler_range = profiler.open_long_range(self.name)

    def leave(self, error: BaseException | None, left_at: int = 0) -> None:
        """If this is cut short, by a signal or at the recursion limit, the span is ended later."""
        end = 0
        try:
            end = (left_at or monotonic_ns()) + self.clock_offset
            # The token holds the earlier context, and through it perhaps a long chain of others.
            token, self._context_token = self._context_token, None
            if token is not None:
                is_innermost = context.current().get(SPAN_KEY) is self
                try:
                    context.detach(token)
                except ValueError:  # a generator was finished in a task that never held this block
                    job_signals.reraise_if_from_handler()
                else:
                    if not is_innermost or context.current():
                        self._skip_blocks_that_were_left(is_innermost)
            if self._profiler_range:
                profiler.close_long_range(self._profiler_range)
            if error is not None:
                self.note_exception(error)
            self.finish(end)
        except BaseException:
            self.tracer.unfinished.append((self, end or monotonic_ns() + self.clock_offset))
            raise

    def finish(self, end: int) -> None:
        self.end(end)

    def _skip_blocks_that_were_left(self, was_innermost: bool) -> None:
        outer = context.current().get(SPAN_KEY)
        while getattr(outer, "context_after_leaving", None) is not None:
            context.attach(outer.context_after_leaving)
            outer = outer.context_after_leaving.get(SPAN_KEY)
        if not was_innermost:
            self.context_after_leaving = context.current()
