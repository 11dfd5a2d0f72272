"""Everything between `instrument()` and `uninstrument()`."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch_otel_exporters.env import Environment

from .. import safety, schema
from .._torch import process_group, profiler
from .._torch.importing import when_imported
from .ending import Ending, EndingWatch
from .ignored_termination import IgnoredTermination
from .output import identity
from .output.options import Options
from .output.output import Output
from .recorder_manager import NEED_THE_TAP
from .services import Adapter, Services
from .steps.open_work import Fate
from .steps.sampling import FIRST_STEPS
from .tracing import clock

A = TypeVar("A", bound=Adapter)
_TICK, _ONE_SECOND = 0.25, 1.0
_TURNS_PER_TICK, _PAUSE_BETWEEN_TURNS = 100, 0.005


class Session:
    """Builds the services, and leads its adapters through start, ticks, flushes, forks and the end.

    It owns the thread that ticks them, and knows nothing of any adapter but its interface.
    """

    def __init__(
        self, options: Options, arguments: Mapping[str, Any], environment: Environment
    ) -> None:
        self.arguments = arguments
        self.services = Services(options, Output(options, arguments, environment))
        self._adapters: list[Adapter] = []
        self._cancels: list[Callable[[], None]] = []
        self._stopping = threading.Event()
        self._is_ticking = False
        self._termination, self._ending = IgnoredTermination(), EndingWatch()

    @safety.shielded
    def start(self, kinds: Iterable[type[Adapter]]) -> None:
        services = self.services
        services.torch_imported.add(services.recorders.start)
        services.torch_imported.add(lambda: services.device.watch_captures(services.patches))
        services.torch_imported.add(
            lambda: process_group.watch(services.patches, services.process_group_changed.notify)
        )
        services.process_group_changed.add(self._learn_rank)
        services.dynamo_imported.add(services.recorders.hook_dynamo)
        services.recorders.replacing.add(services.steps.use)
        self._ending.watch(services.patches, self._leave_on_purpose, self._flush_before_signal)
        # The program may flush or shut down its provider itself, and expects every span there.
        for name in ("force_flush", "shutdown"):
            if hasattr(provider := services.output.provider, "__dict__") and hasattr(
                provider, name
            ):
                services.patches.observe(
                    provider, name, self._before_provider_flushes, self._provider_flushed
                )
        services.steps.starting.add(self._before_step)
        services.compile_starting.add(self._learn_rank)
        for kind in kinds:
            safety.shielded(self._install)(kind)
        services.output.learn_rank()
        self._apply_identity()
        safety.start_thread("torch-otel", self._tick_until_stopped)
        if (
            "multiprocessing.util" in sys.modules
            and sys.modules["multiprocessing"].parent_process()
        ):
            self._finish_with_child()
        self._cancels.append(when_imported("torch", self._torch_imported))

    def _install(self, kind: type[Adapter]) -> None:
        adapter = kind()
        adapter.install(self.services)
        self._adapters.append(adapter)

    def _torch_imported(self) -> None:
        self.services.torch_imported.notify()
        self._cancels.append(when_imported("torch._dynamo", self.services.dynamo_imported.notify))

    def adapter(self, kind: type[A]) -> A | None:
        """For the public functions that belong to one adapter. None if its install failed."""
        return next((adapter for adapter in self._adapters if isinstance(adapter, kind)), None)

    def _before_provider_flushes(self, timeout_millis: float = 30_000) -> float:
        self.services.steps.judge_batch()
        return time.monotonic() + min(timeout_millis / 1000, self.services.options.exit_timeout)

    def _provider_flushed(self, _: object, deadline: float | None, *more: Any, **kw: Any) -> None:
        self.services.output.flush_for_processor(deadline or 0.0)

    def _leave_on_purpose(self) -> None:
        if open_work := self.services.output.open_work:
            open_work.show_fate(Fate.LEAVES_ON_PURPOSE)

    def _flush_before_signal(self) -> None:
        """Another thread flushes, as this one may be in a handler that has interrupted our locks."""
        timeout = self.services.options.exit_timeout
        safety.start_thread("torch-otel-last", lambda: self.flush(timeout)).join(timeout)

    # ---- Identity. The rank may become known, or a worker turn out to be a rank, after the start.

    def _before_step(self, is_explicit: bool) -> None:
        steps, output = self.services.steps, self.services.output
        if output.shares_a_courier and (is_explicit or steps.count):
            output.become_a_job()
            self._apply_identity()
        self._learn_rank()
        if output.open_work and not identity.is_pool_worker():
            output.open_work.show_fate(Fate.MUST_END_IN_ORDER)
        if steps.count:  # until now, a process group could have settled it
            output.warn_if_ranks_are_apart()
        if steps.count >= FIRST_STEPS and not output.shares_a_courier:
            steps.starting.include(self._before_step, False)  # once a second is enough from here on

    def _learn_rank(self) -> None:
        if self.services.output.learn_rank():
            self._apply_identity()

    def _apply_identity(self) -> None:
        self.services.steps.identify(
            self.services.output.step_identity(), self.services.output.open_work
        )
        if self.services.output.open_work:
            self.services.output.open_work.show_rank(self.services.output.identity.is_distributed)
        self.services.identity_changed.notify()

    # ---- The background thread. It sleeps nearly always: while it runs, the job waits for the GIL.

    def _tick_until_stopped(self) -> None:
        steps, pause, since_second, count = self.services.steps, _TICK, 0.0, 0
        while not self._stopping.wait(pause):
            since_second = 0.0 if since_second + pause >= _ONE_SECOND else since_second + pause
            self._while_running(self.services.recorders.poll)
            busy = [a for a in self._adapters if self._while_running(a.tick, not since_second)]
            for work in () if since_second else (self._catch_up, self.services.output.publish):
                self._stopping.wait(_PAUSE_BETWEEN_TURNS)  # so that no short step pays for all
                self._while_running(work)
            for _ in range(_TURNS_PER_TICK):
                if not busy or self._stopping.wait(_PAUSE_BETWEEN_TURNS):
                    break
                busy = [adapter for adapter in busy if self._while_running(adapter.tick, False)]
            # Steps make their own spans, which leaves only the metrics to wake up for.
            is_stepping, count = steps.count != count, steps.count
            pause = _ONE_SECOND if is_stepping and not steps.ended else _TICK
        self.services.thread_stopping.notify()

    def _while_running(self, work: Callable[..., bool | None], *arguments: Any) -> bool:
        self._is_ticking = True
        is_busy = not self._stopping.is_set() and safety.shielded(work)(*arguments)
        self._is_ticking = False
        return bool(is_busy)

    def _wait_for_tick(self, deadline: float) -> bool:
        """A tick never ends if it needs a lock that this thread took before a signal handler ran."""
        deadline = max(deadline, time.monotonic() + _TICK)
        while self._is_ticking and time.monotonic() < deadline:
            time.sleep(0.001)
        return not self._is_ticking

    def _catch_up(self) -> None:
        clock.follow_wall_clock()
        self._learn_rank()
        self.services.tracer.end_unfinished()
        is_ending = self._termination.was_asked_for()
        self._count_steps()
        if is_ending and (courier := self.services.output.courier):
            self.services.output.publish()
            courier.ship_now()

    def _count_steps(self) -> None:
        steps, output = self.services.steps, self.services.output
        steps.judge_batch()
        steps.ledger.count()
        recorders = self.services.recorders
        if recorders.lacks_the_tap and (steps.count or recorders.last_busy):
            for feature in NEED_THE_TAP:
                output.meters.add(schema.MISSING, 1, feature)
        output.keep_records(steps.ledger.lists.take(steps.ledger.missing, steps.sampler.typical))
        output.keep_records(steps.judge.take_route_counts())
        if output.open_work:
            output.open_work.show_typical(steps.sampler.typical)

    # ---- Flushing, stopping and forking

    def _flush_adapters(self, deadline: float) -> bool:
        self._catch_up()
        results = [safety.shielded(adapter.flush)(deadline) for adapter in self._adapters]
        self.services.steps.stop_waiting_for_device(list(self.services.steps.on_device))
        self._count_steps()
        self.services.output.publish()
        return False not in results

    @safety.shielded
    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        is_complete = self._wait_for_tick(deadline) and self._flush_adapters(deadline)
        return self.services.output.flush(deadline) and is_complete

    def stop(self, at_exit: bool) -> None:
        if self._stopping.is_set():
            return
        services, deadline = self.services, time.monotonic() + self.services.options.exit_timeout
        self._stopping.set()
        ending = self._ending.ending() if at_exit else Ending(None if sys.exc_info()[1] else False)
        try:
            can_flush = self._wait_for_tick(deadline)
            safety.shielded(self._end_open_work)(ending, at_exit)
            if can_flush:
                safety.shielded(self._flush_adapters)(deadline)
        finally:  # a signal handler may raise while a flush waits
            undos = (
                services.patches.undo,
                services.recorders.stop,
                services.steps.forget,
                self._termination.stop,
            )
            for undo in (*self._cancels, *undos):
                safety.shielded(undo)()
            safety.shielded(services.output.close)(deadline, at_exit, bool(ending.has_failed))

    def _end_open_work(self, ending: Ending, at_exit: bool) -> None:
        self.services.tracer.end_unfinished()
        if ending.error is not None:
            self.services.crashed.notify(ending.error)
        elif ending.has_failed is False or (ending.has_failed is None and at_exit):
            self.services.ending_in_order.notify(ending.has_failed is False)
        for adapter in self._adapters:
            safety.shielded(adapter.uninstall)()
        profiler.close_long_ranges()
        self.services.steps.keep_steps_with_spans()
        # After a failure, open steps are left to the courier, which reports them as interrupted.
        for step in () if ending.has_failed else list(self.services.steps.open.values()):
            step.set_attribute(schema.UNFINISHED, True)
            step.finish(step.now())

    def after_fork(self) -> None:
        if self._stopping.is_set():
            return
        services = self.services
        self._is_ticking, self._stopping = False, threading.Event()
        parts: tuple[Any, ...] = (
            services.output,
            services.recorders,
            services.steps,
            services.pauses,
        )
        parts += (services.device, self._termination, self._ending, *self._adapters)
        for part in parts:
            safety.shielded(part.after_fork)()
        services.steps.starting.add(self._before_step)
        safety.start_thread("torch-otel", self._tick_until_stopped)
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(self, Session._finish_with_child)

    def _finish_with_child(self) -> None:
        """multiprocessing ends its children with os._exit(), which skips atexit."""
        util = sys.modules["multiprocessing.util"]
        util.Finalize(None, self.stop, kwargs={"at_exit": True}, exitpriority=-100)
