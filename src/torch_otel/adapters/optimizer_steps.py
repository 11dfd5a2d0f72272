"""Steps without code changes: each runs from one round of optimizer steps to the next."""

import threading
import weakref
from time import monotonic, monotonic_ns
from typing import Any

from .. import safety, schema
from .._torch import autograd_threads, optimizer_hooks, untraced
from ..core.services import Adapter, Services
from ..core.steps.step import Step
from ..core.tracing import clock

# An optimizer that has stopped stepping must not swallow the calls of whatever comes next.
_GIVE_UP_AFTER_NS = 600 * 10**9
_REPLAYS_AFTER_NS = 10 * 10**9
_MOST_OPERATORS_IN_SET_UP, _LEAST_SET_UP_NS = 10**6, 20 * 10**6
_MARK_REPLAYS = "Put each replay in a step of its own: `with torch_otel.step(): graph.replay()`."
_Optimizers = dict[int, weakref.ref[Any]]  # by id(), since an optimizer need not be hashable


class OptimizerSteps(Adapter):
    """Opens and closes the automatic step, until the program's first `step()` takes over."""

    def install(self, services: Services) -> None:
        self._steps, self._recorders = services.steps, services.recorders
        self._device, self._tracer, self._output = services.device, services.tracer, services.output
        self._enabled, self._optimizer_made = services.options.auto_steps, services.optimizer_made
        self._captured: tuple[int, int] | None = None  # when, and the steps that had ended by then
        self._expected: _Optimizers = {}
        self._stepped: _Optimizers = {}
        self._last_step_at, self._trains = 0, False
        services.recorders.replaced.add(self._name_idle_collectives)
        self._lock = threading.RLock()
        if self._enabled:
            hooks = (services.patches, self._optimizer_created, self._optimizer_stepped)
            services.torch_imported.add(lambda: optimizer_hooks.install(*hooks))
            services.recorders.step_end_due.add(self._end_step)
            services.steps.starting_explicit.add(self._hand_over_to_explicit_steps)
            services.crashed.add(self._fail)

    def _optimizer_created(self, optimizer: Any) -> None:
        self._optimizer_made.notify()
        if open_work := self._output.open_work:
            open_work.show_training()
        self._trains = self._steps.ledger.lists.is_training = True
        self._name_idle_collectives()
        if self._enabled:
            self._expected[id(optimizer)] = weakref.ref(optimizer)
            if self._steps.automatic is None:
                self._steps.begin(None, automatic=True)
                if (tap := self._recorders.tap) and not self._steps.count:
                    tap.watch_for_training(_MOST_OPERATORS_IN_SET_UP)

    def _name_idle_collectives(self, *_: object) -> None:
        if tap := self._recorders.tap:
            tap.set_idle_collectives(() if self._trains else schema.HAND_OUT_WORK)

    def _leave_out_set_up(self, step: Step) -> None:
        """The first step began when the optimizer was made, which may be long before training."""
        seen = tap.watch_for_training(0) if (tap := self._recorders.tap) else 0
        began = min(filter(None, (seen, step.training_began)), default=0)
        if began + step.clock_offset - step.start_time > _LEAST_SET_UP_NS and began:
            step.start_after_set_up(began)

    def _optimizer_stepped(self, optimizer: Any) -> None:
        """A step is over when each optimizer of the last step has had its turn."""
        if not self._enabled:
            return
        if self._device.captures:
            self._captured = clock.now(), self._steps.count
        earlier = self._stepped.get(id(optimizer))
        if earlier and earlier() is optimizer:
            # One that was expected never came, so the step really ended at the last turn.
            self._close(self._last_step_at, is_late=True)
        self._stepped[id(optimizer)] = weakref.ref(optimizer)
        self._last_step_at = monotonic_ns()
        expected = list(self._expected.items())
        if all(key in self._stepped or alive() is None for key, alive in expected):
            recorder = self._recorders.recorder
            if not (recorder and recorder.defer_step_end()):
                self._end_step()

    @untraced.mark
    def _end_step(self) -> None:
        if self._enabled:
            self._close(monotonic_ns())

    def _close(self, end: int, reopen: bool = True, is_late: bool = False) -> None:
        steps = self._steps
        with self._lock:
            if self._stepped:
                self._expected, self._stepped = self._stepped, {}
            step = steps.automatic
            if step and not steps.count:
                self._leave_out_set_up(step)
            successor = steps.split(step, end) if step and is_late else 0
            if step:
                step.leave(None, end)
            else:
                steps.skip_number()  # its start was not seen, but all ranks must count it
            if reopen:
                # An optimizer that steps inside backward does so for the thread that called that.
                thread = step.thread if step and autograd_threads.this_thread.is_one else 0
                steps.begin(None, True, successor, end, thread)

    def _end_early(self) -> None:
        """End the open automatic step early. It is a step only if an optimizer had its turn."""
        with self._lock:
            if self._stepped:
                self._close(self._last_step_at, reopen=False)
            if step := self._steps.automatic:
                step.finish_as_no_step()

    def flush(self, deadline: float) -> None:
        """Export what the open step holds, so that nothing exported lacks its parent."""
        step = self._steps.automatic
        if step and step.thread == threading.get_ident():
            goes_on = not self._stepped
            self._end_early()
            started = step.start_time - step.clock_offset if goes_on else 0
            self._steps.begin(None, automatic=True, started=started)

    def _fail(self, crash: BaseException) -> None:
        step = self._steps.automatic
        if step and self._steps.count:
            step.note_exception(crash)
            self._close(monotonic_ns(), reopen=False)

    def _tell_of_captured_step(self) -> None:
        """A replay runs no Python, so the optimizer in it marks no step."""
        captured, self._captured = self._captured, None
        if captured and self._steps.count <= captured[1] + 1:
            safety.say_once(
                f"the optimizer was captured in a graph, so no step is seen. {_MARK_REPLAYS}"
            )
            attributes = {schema.GRAPH_FIX: _MARK_REPLAYS}
            span = self._tracer.start(
                schema.CAPTURED_STEP, None, captured[0], attributes, important=True
            )
            span.end(captured[0])

    def uninstall(self) -> None:
        self._tell_of_captured_step()
        self._enabled = False
        self._end_early()
        if tap := self._recorders.tap:
            tap.watch_for_training(0)

    def _hand_over_to_explicit_steps(self) -> None:
        if self._enabled:
            self._steps.starting_explicit.include(self._hand_over_to_explicit_steps, False)
            self._captured = None
            self.uninstall()
            self._steps.restart_numbers()

    def tick(self, is_once_a_second: bool) -> None:
        step, calls_go_on = self._steps.automatic, monotonic() - self._recorders.last_busy < 2
        if (captured := self._captured) and clock.now() - captured[0] > _REPLAYS_AFTER_NS:
            self._tell_of_captured_step()
        patience = max(_GIVE_UP_AFTER_NS, 10 * self._steps.sampler.typical)
        if step and calls_go_on and step.now() - step.start_time > patience:
            self._end_early()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._stepped.clear()
