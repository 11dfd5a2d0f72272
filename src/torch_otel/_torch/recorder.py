"""The recorder: what the native tap and its Python fallback both offer, and the records they give.

A *slot* numbers a cache entry; slot 0 stands for an unknown function. A *token* names a step.
Recorders measure on the monotonic clock, and add a `clock_offset` to the times that they hand over.
"""

import enum
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any, NamedTuple, Protocol

FIRST_CALLS = 10  # of each region; they are always exported
PER_STEP = 100  # calls, and ranges; any more are only added up
MAX_LOOSE = 4096  # calls outside steps that wait to become spans
# Reading the scheduler's totals takes two system calls, which steps shorter than this share.
USAGE_INTERVAL_NS = 2_000_000
# One collective or wait for each millisecond of a step keeps the cost of their marks under 1% of it.
_TIME_FOR_A_COLLECTIVE_NS = 1_000_000
TAP_LIMITS = (FIRST_CALLS, PER_STEP, MAX_LOOSE, USAGE_INTERVAL_NS, _TIME_FOR_A_COLLECTIVE_NS)
# These two mirror native/state.h.
BUCKETS = 19
NO_LOOKUP, HIT, EAGER = range(3)


class Call(NamedTuple):
    """A cache lookup, the region that ran after it, or both. A time that was not measured is 0."""

    slot: int
    result: int
    lookup_start: int
    lookup_end: int
    start: int
    end: int
    pregraph_start: int
    pregraph_end: int
    thread: int
    context: Any  # OpenTelemetry's, or None


class Range(NamedTuple):
    """A `record_function` block."""

    name: str
    start: int
    end: int
    thread: int
    cut: bool  # its step ended first


class Fold(NamedTuple):
    """The totals of the calls of one slot, or the ranges of one name, that a step had no room for."""

    subject: int | str
    eager: bool
    number: int
    time: int
    start: int
    end: int


class StepEvents(NamedTuple):
    calls: list[Call]
    ranges: list[Range]
    folds: list[Fold]
    has_first_call: bool  # one of a region's first calls, which are always exported


class Durations(NamedTuple):
    """Nanoseconds. Bucket k counts durations of up to 2^k microseconds."""

    total: int
    least: int
    buckets: list[int]


class Counts(NamedTuple):
    """Everything that one slot did, whether it became a span or not."""

    slot: int
    calls: int
    hits: int
    eager: int
    self_time: int
    lookups: Durations | None
    pregraph: Durations | None


class LastRun(NamedTuple):
    """What was true when a watched region last started."""

    addresses: list[int]
    next_hook_id: int


class StepTimes(NamedTuple):
    """What a recorder measured of one step. Times are nanoseconds, and -1 if they are not known."""

    input: int = -1
    collective: int = -1  # asleep while a gloo collective was in flight
    gc: int = -1
    cpu_contention: int = -1  # ready to run, and waiting for a CPU
    input_before: int = 0  # since the thread's last step
    collective_before: int = 0  # the time in which one was in flight, since then too
    calls: int = 0  # compiled calls, batches, and forward passes of DDP and FSDP
    asleep: int = 0
    other_threads_cpu: int = 0
    wakeups: int = 0
    uses_nccl: bool = False  # or another backend whose ranges end at the enqueue


class DeviceStep(NamedTuple):
    """One step on its stream, in nanoseconds. Time on a stream includes its idle gaps."""

    token: int
    start: int  # on the host's monotonic clock
    duration: int
    gap: int  # since the stream finished the step before
    starved_before: int  # the part of the gap before the host began this step
    input: int  # the stream had run dry, and the host was in a DataLoader
    paused: int  # the same, with the host in a pause
    collective: int  # -1 if there were too many to mark
    exposed: int  # the part of it in which the stream waited for one
    queued: int  # the stream is known to have had work, other than that
    # These leave out the waits, and the time in which the stream had run dry.
    before_backward: int = 0
    queued_before_backward: int = 0
    backward: int = 0
    optimizer: int = 0


class Stretch(enum.IntEnum):
    """What a function's call is to the device. It mirrors native/device_marks.h."""

    WAIT = 0  # for a collective
    BACKWARD = 1


# As in native/values.h.
RECORD_TYPES = (Call, Range, Fold, StepEvents, Durations, Counts, LastRun, StepTimes, DeviceStep)


class Wiring(NamedTuple):
    """What a recorder needs from the session."""

    context_variable: Any  # OpenTelemetry's ContextVar, or None
    step_key: str  # where a context holds its step's token
    on_step_end: Callable[[], object]


class Recorder(Protocol):
    """Sees every compiled call and range, and keeps a bounded number until they are asked for."""

    on_collection: Callable[[str, dict[str, int]], object]  # for `gc.callbacks`

    # ---- Compiles

    def hold_lookup(self) -> None:
        """Dynamo has been handed this thread's frame, so its lookup was not an eager call."""

    def claim_miss(self) -> tuple[int, int] | None:
        """The monotonic start and end of the lookup that led to this compile, if there was one."""

    def resume(self, paused: int, callback: Any, /) -> None:
        """A compile is over: leave its time out of the open region, and listen again."""

    def register_region(self, compile_id: str, ends_step: bool, /) -> int:
        """A new slot for this id, which `reset()` may have freed for another function."""

    def region_id(self, slot: int, /) -> str: ...

    def name_eager_calls(self, slot: int, callback: Any, /) -> None:
        """Count later eager lookups from this place under `slot`."""

    def watch(self, slot: int, attributes: list[tuple[weakref.ref[type], str]], /) -> None:
        """Note the address of these class attributes, and the next hook id, at each run."""

    def last_run(self, slot: int, /) -> LastRun: ...

    # ---- Steps

    def open_step(
        self, token: int, automatic: bool, thread: int, started: int, number: int, epoch: int, /
    ) -> bool:
        """The step gets the ranges of `thread`, a `get_ident()`; an automatic one, its calls too.

        True if the recorder shows it in the open work, which it tries unless `started` is 0.
        """

    def split_step(self, token: int, successor: int, since: int, /) -> None:
        """The step ended at the monotonic time `since`. What came later goes to `successor`."""

    def leave_step(self, token: int, end: int, /) -> bool:
        """Take the step's last readings. True if it holds one of a region's first calls."""

    def close_step(self, token: int, wanted: bool, clock_offset: int, /) -> StepEvents | None:
        """Forget a step that was left. Returns its events, if they are wanted or hold a first call."""

    def take_times(self) -> StepTimes | None:
        """Of the step that this thread has just closed. None for most short, uneventful ones."""

    def defer_step_end(self) -> bool:
        """True if a region is open here; `on_step_end` is then called when it has ended."""

    # ---- Calls outside steps, and counts

    def grant(self, calls: int, most: int, /) -> None:
        """Allow more calls outside steps to be recorded."""

    def take_calls(self, clock_offset: int, /) -> list[Call]:
        """Calls recorded outside steps."""

    def take_counts(self) -> list[Counts]:
        """Counts of every call since the last time, recorded or not."""

    def mute(self, muted: bool, /) -> None:
        """Only count, because a profiler is recording the same events."""

    # ---- The end

    def forget_events(self) -> None: ...

    def stop(self) -> None: ...


class Tap(Recorder, Protocol):
    """What only the recorder in C++ can do, since it alone sees ranges, operators and the device."""

    # ---- Steps

    def set_open_work(self, memory: Any, /) -> None:
        """Where to show open steps and ranges to the courier, or None."""

    def begin_pause(self, token: int, /) -> None:
        """Python is timing what the step does from here on, all but its collectives."""

    def end_pause(self, token: int, elapsed: int, /) -> int:
        """The part of `elapsed` that the tap has not counted itself."""

    def add_past_pause(self, token: int, start: int, end: int, /) -> None:
        """Python has timed this stretch, so leave it out of a fetch or a collective around it."""

    def set_idle_collectives(self, names: tuple[str, ...], /) -> None:
        """Those that `StepTimes.collective_before` leaves out, by their operations' names."""

    def watch_operators(self, thread: int, /) -> bool:
        """Watch a thread, or with -1 all, or with 0 none. True if an operator has run meanwhile."""

    def watch_for_training(self, most_operators: int, /) -> int:
        """Watch this thread, or with 0 stop. Returns when training began in the last watch, or 0."""

    # ---- The accelerator

    def time_device(self, device_type: str | None, /) -> None:
        """Begin, or with None cease, to mark steps on devices of this type."""

    def device_failure(self) -> str:
        """Why steps are not marked although that was asked for, or nothing."""

    def set_capturing(self, is_capturing: bool, /) -> None:
        """Once this returns, no device call is under way, and none is made during the capture."""

    def start_on_device(self, token: int, /) -> list[DeviceStep]:
        """Mark the start of a step, unless the token is 0. Returns the steps that are done."""

    def end_on_device(self, token: int, is_wanted: bool, /) -> bool:
        """Mark the end of a step. True if a `DeviceStep` will come."""

    def marked(self, function: Any, kind: Stretch, is_method: bool, /) -> Any:
        """The function, with a mark on the step's stream before and after each call."""

    def dump_nccl_record(self) -> bytes | None:
        """The older NCCL backend's flight record, read without the GIL. None if it cannot be."""

    def device_memory(self, device_type: str, index: int, /) -> tuple[int, int] | None:
        """Allocated and reserved bytes, read without the GIL. None if that cannot be done."""

    # ---- Profiles

    def follow(
        self, on_context_switch: Callable[[], object], clock_offset: int, notes_waits: bool, /
    ) -> dict[int, Context | None]:
        """Record the operators of other threads. Returns a copy of each one's context, by ident.

        With `notes_waits`, an operator that may wait for the device counts as a context switch.
        """

    def call_at_next_operator(self) -> None:
        """Have the profiled thread call `on_context_switch` as if its context had changed."""

    def unfinished_events(self) -> int:
        """Events that began under an earlier profile, and are still open."""

    def unfollow(self) -> tuple[bytes, int]:
        """Those operators (see native/window.h), and the number that did not fit."""
