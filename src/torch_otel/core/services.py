"""The two interfaces between the core and its sources of data: `Adapter` and `Services`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._torch.assumptions import Assumptions
from .._torch.patches import Patches
from ..compilation import Compilation
from ..subscribers import Subscribers
from .device import Device
from .output.options import Options
from .output.output import Output
from .pause_timer import PauseTimer
from .recorder_manager import RecorderManager
from .steps.lifecycle import Steps
from .tracing.span import Span


class CompileEnded(NamedTuple):
    """What `Services.compile_ended` tells."""

    record: Compilation
    outer: Span | None  # the phase of another compile that this one ran inside
    assumptions: Assumptions | None  # if it made a cache entry


class Services:
    """All that an adapter may use. Adapters reach each other only through its subscribers.

    Step events are on `steps`, and the recorder's on `recorders`. Patches and subscriptions end
    with the session, so an adapter need not undo them.
    """

    def __init__(self, options: Options, output: Output) -> None:
        self.options, self.output = options, output
        self.tracer, self.meters = output.tracer, output.meters
        self.steps = Steps(self.tracer, self.meters, options.span_budget, output.step_identity())
        self.recorders = RecorderManager(options)
        self.pauses = PauseTimer(self.steps, self.recorders, output)
        self.patches, self.device = Patches(), Device()
        # What `with step():`, `with span():` and `with profile():` call as they are entered.
        self.openers: dict[str, Callable[[Any], Any]] = {
            "step": self.steps.begin,
            "step with tokens": self.steps.begin_with_tokens,
            "span": self.steps.begin_span,
        }
        # We never import torch ourselves, so hooks wait for these two.
        self.torch_imported: Subscribers[[]] = Subscribers()
        self.dynamo_imported: Subscribers[[]] = Subscribers()
        self.process_group_changed: Subscribers[[]] = Subscribers()  # it was made or destroyed
        self.identity_changed: Subscribers[[]] = Subscribers()  # also once at the start
        self.optimizer_made: Subscribers[[]] = Subscribers()  # before its automatic step begins
        self.compile_starting: Subscribers[[]] = Subscribers()  # of a frame, before any span
        # With what became of the lookup before it: "reported", "miss", or None if there was none.
        self.compile_began: Subscribers[[Span, str | None]] = Subscribers()
        self.compile_ended: Subscribers[[CompileEnded]] = Subscribers()
        self.thread_stopping: Subscribers[[]] = Subscribers()  # on the background thread
        self.crashed: Subscribers[[BaseException]] = Subscribers()  # what is ending the program
        # The program, or else the session. It is told False if only the exit status will show it.
        self.ending_in_order: Subscribers[[bool]] = Subscribers()


class Adapter:
    """One source of data. An exception in any method is counted, and stops no other adapter."""

    def install(self, services: Services) -> None:
        """Set up, and subscribe. Torch may not have been imported yet."""
        raise NotImplementedError

    def uninstall(self) -> None:
        """Stop, and end whatever is open. One last `flush` follows."""

    def tick(self, is_once_a_second: bool) -> bool | None:
        """On the background thread, up to four times a second. The job waits for the GIL meanwhile.

        System calls belong in the tick that comes once a second. Return True to be called again soon.
        """

    def flush(self, deadline: float) -> bool | None:
        """Export everything that has ended. Return False if some is left at the monotonic deadline."""

    def after_fork(self) -> None:
        """In the child: replace locks, and forget what is the parent's to report."""
