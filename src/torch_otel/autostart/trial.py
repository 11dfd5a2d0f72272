"""A job that `torch-otel tune` runs: it applies the trial's settings, and notes each compiled call.

This is the only place where torch-otel changes one of torch's settings.
"""

import atexit
import glob
import json
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import api, launch, safety
from .._torch import trial_hooks, untraced
from .._torch.importing import when_imported
from ..core import active

_COMPARED_CALLS, _MOST_CALLS = 64, 100_000
# After this many calls without a step, a job that records gradients is taken to have no steps.
_MOST_CALLS_IN_A_STEP = 256
_WAIT_FOR_RANKS = 10  # seconds


class _Calls:
    """The outermost calls of compiled functions: when each began, and a summary of the first results."""

    def __init__(self, folder: str, most_steps: int | None) -> None:
        self._folder, self._most_steps, self._pid = folder, most_steps, os.getpid()
        self._local, self._is_training = threading.local(), False
        self._starts: list[int] = []
        self._results: list[list[trial_hooks.Summary]] = []
        atexit.register(safety.shielded(self._save))

    @untraced.mark_frame_only
    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if getattr(self._local, "is_inside", False) or os.getpid() != self._pid:
            return function(*args, **kwargs)
        self._begin()
        self._local.is_inside = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._local.is_inside = False
        if len(self._results) < _COMPARED_CALLS:
            safety.shielded(self._summarise)(result)
        return result

    def _begin(self) -> None:
        if len(self._starts) < _MOST_CALLS:
            self._starts.append(time.time_ns())
        if self._most_steps and active.session:
            steps = active.session.services.steps
            may_train = self._is_training and len(self._starts) <= _MOST_CALLS_IN_A_STEP
            has_steps = steps.count or steps.current() or may_train
            if (steps.count if has_steps else len(self._starts) - 1) >= self._most_steps:
                self._end_the_job()

    def _summarise(self, result: Any) -> None:
        self._results.append(trial_hooks.summaries(result))
        self._is_training |= any(summary.requires_grad for summary in self._results[-1])

    def _end_the_job(self) -> None:
        """The program's own clean-up does not run, so it saves no model from a run that was cut short."""
        api.uninstrument()
        safety.shielded(self._save)()
        # A peer may still be in the last step's collective. A barrier could meet another call.
        deadline = time.monotonic() + _WAIT_FOR_RANKS
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        while (
            len(glob.glob("calls-*", root_dir=self._folder)) < ranks and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _save(self) -> None:
        if self._starts and os.getpid() == self._pid:
            results = [
                [(shape, *sums.tolist()) for shape, sums, _ in call] for call in self._results
            ]
            name = f"calls-{int(os.environ.get('RANK', '0')):06}-{self._pid}.json"
            with open(os.path.join(self._folder, name), "w") as file:
                json.dump({"starts": self._starts, "results": results}, file)


def begin(folder: str) -> None:
    """Call it once torch is imported. The same seed makes the trials' results comparable."""
    with open(os.path.join(folder, launch.TRIAL_FILE)) as file:
        plan = json.load(file)
    trial_hooks.seed()
    random.seed(0)
    when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(0))
    calls = _Calls(folder, plan["steps"])
    trial_hooks.install(calls.call)
    exec(plan["setup"], {})
