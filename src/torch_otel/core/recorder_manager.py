"""Owns the one recorder: the native tap once it is built, the Python fallback until then."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from torch_otel_exporters import job_signals

from .. import safety
from .._torch import call_hooks
from .._torch.call_hooks import CallHooks
from .._torch.fallback_readings import Readings
from .._torch.recorder import Counts, Recorder, Tap, Wiring
from .._torch.tap_build import TapBuild, TapUnavailable
from ..subscribers import Subscribers
from .output.options import Options
from .tracing import context

_KNOWN_REGIONS = 8192
NEED_THE_TAP = ("collectives", "device_time", "lookup_time", "ranges")  # see `schema.MISSING`
WITHOUT_THE_TAP = (
    "Without it, waits for collectives, device time, cache lookup times and `record_function` "
    "ranges are not measured, so a straggler is named only for its input or its Python code. "
    "All else is recorded."
)


class Region(NamedTuple):
    """What is known of a cache entry."""

    compile_id: str
    function: str | None = None
    graph_keys: Sequence[str] = ()
    ends_step: bool = False  # an optimizer's step is inlined in it


class RecorderManager:
    """Builds and swaps the recorder, and knows which cache entry each of its slots stands for.

    `recorder` is None until torch is imported. Read it anew each time, since it may be replaced.
    """

    def __init__(self, options: Options) -> None:
        # Both are given the new recorder. The first comes while the old slots still hold.
        self.replacing: Subscribers[[Recorder, Tap | None]] = Subscribers()
        self.replaced: Subscribers[[Recorder]] = Subscribers()
        self.frame_visited: Subscribers[[]] = Subscribers()  # Dynamo was handed a frame
        self.step_end_due: Subscribers[[]] = Subscribers()  # see `Recorder.defer_step_end`
        self.recorder: Recorder | None = None
        self.tap: Tap | None = None  # the same object, once that is the one in C++
        self.hooks: CallHooks | None = None
        self.slots: dict[str, int] = {}  # the latest of each compile id
        self.last_busy = 0.0  # when counts last showed any call
        self._options = options
        self._wiring = Wiring(
            context.variable, context.STEP_KEY, safety.shielded(self.step_end_due.notify)
        )
        self._regions: dict[int, Region] = {}
        self._build: TapBuild | None = None
        self._may_wait, self._is_muted = True, False
        self._lock = threading.RLock()

    @property
    def lacks_the_tap(self) -> bool:
        """For good, and not only while it is being built."""
        return self.recorder is not None and self.tap is None and self._build is None

    @property
    def python_readings(self) -> Readings | None:
        """What stands in for the tap's readings of a step, while there is no tap."""
        return getattr(self.recorder, "readings", None)

    def register(self, region: Region) -> int:
        assert self.recorder is not None
        slot = self.recorder.register_region(region.compile_id, region.ends_step)
        self.slots[region.compile_id], self._regions[slot] = slot, region
        if len(self.slots) > _KNOWN_REGIONS:
            del self.slots[next(iter(self.slots))]
        return slot

    def region(self, slot: int) -> Region:
        assert self.recorder is not None
        return self._regions.get(slot) or Region(self.recorder.region_id(slot))

    def regions(self) -> list[Region]:
        return [self.region(slot) for slot in list(self.slots.values())]

    def take_counts(self) -> list[Counts]:
        counts = self.recorder.take_counts() if self.recorder else []
        if counts:
            self.last_busy = time.monotonic()
        return counts

    def mute(self, muted: bool) -> None:
        """For while a profiler records the same events. A tap built meanwhile is used afterwards."""
        self._is_muted = muted
        if self.recorder:
            self.recorder.mute(muted)

    # ---- Building and swapping

    def start(self) -> None:
        """Call once torch is imported."""
        if self._options.native_tap:
            try:
                self._build = TapBuild()
                self._build.start()
            except (TapUnavailable, OSError) as error:
                job_signals.reraise_if_from_handler()
                self._give_up(error)
        self.poll()
        with self._lock:
            if self.recorder is None:
                self._use(call_hooks.start_fallback(self._wiring), None)

    def hook_dynamo(self) -> None:
        """If nothing is compiled yet, the first compiled call is a compile, and may wait."""
        assert self.recorder is not None
        with self._lock:
            waits = self._build is not None and self._may_wait and not call_hooks.has_compiled()
            wait = safety.shielded(self.wait) if waits else None
            self.hooks = CallHooks(self.recorder, self.frame_visited.notify, wait)

    def wait(self) -> None:
        """Wait, once and for a bounded time, so that even a machine's first run is complete."""
        if self._may_wait and self._build:
            self._may_wait = False
            self.poll(self._options.tap_wait)
            if self._build:
                safety.say(
                    "our C++ extension is still being built; lookups and waits are timed once it is"
                )

    def poll(self, wait: float = 0.0) -> None:
        build = self._build
        if build is None or (self._is_muted and not wait):
            return
        try:
            module = build.load(wait)
        except TapUnavailable as error:
            job_signals.reraise_if_from_handler()
            self._give_up(error)
            return
        with self._lock:
            if module and self._build:
                self._build = None
                if self.hooks:
                    self.hooks.remove()
                tap = call_hooks.start_native(module, self._wiring)
                self._use(tap, tap)
                if self.hooks:
                    self.hook_dynamo()

    def _use(self, recorder: Recorder, tap: Tap | None) -> None:
        self.replacing.notify(recorder, tap)
        old, regions = self.recorder, self.regions()
        self.recorder, self.tap, self._regions = recorder, tap, {}
        for region in regions:
            self.register(region)
        self.replaced.notify(recorder)
        if old:
            old.stop()

    def _give_up(self, error: Exception) -> None:
        self._build = None
        safety.say_once(
            f"our C++ extension is not available ({error}). {WITHOUT_THE_TAP} To have it, install "
            "g++, or run `torch-otel doctor` in a build stage of your image and copy its cache"
        )

    def after_fork(self) -> None:
        self._lock, self._build = threading.RLock(), None
        if self.tap:
            self.tap.watch_for_training(0)
        if self.recorder:
            self.recorder.forget_events()

    def stop(self) -> None:
        with self._lock:
            self._build = None
            if self.hooks:
                self.hooks.remove()
            if self.tap:
                self.tap.set_open_work(None)
                self.tap.watch_operators(0)
                self.tap.watch_for_training(0)
                self.tap.time_device(None)
            if self.recorder:
                self.recorder.stop()
