"""One run of `py-spy record`, which reads a process's stacks at random times without pausing it."""

import collections
import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ...core.stack_text import Frame
from ...core.tracing import clock
from ..stacks import py_spy_path

_OUTPUT = 3  # py-spy's descriptor for its trace
_START_DELAY_NS = 1_500_000  # from its launch to the moment that its times count from
_LOOK_EVERY, _PATIENCE = 0.25, 20.0
_LOOKED_BACK = 100  # samples


class Sample(NamedTuple):
    """A stack, outermost frame first, that a thread had from this time until its next sample."""

    time: int
    thread: int
    stack: tuple[Frame, ...]  # empty once the recording has ended


class Output(NamedTuple):
    started: int
    trace: bytes
    complaint: str
    cpu_seconds: float


class _Place(msgspec.Struct, gc=False):
    filename: str
    line: int | None = None


class _Event(msgspec.Struct, gc=False):
    """The start or the end of a frame, in Chrome's trace format."""

    args: _Place
    name: str
    ph: str
    tid: int
    ts: int


_decode = msgspec.json.Decoder(list[_Event]).decode


class Recording:
    """It ends after about `seconds`, or with the process, or soon after `cut_short`."""

    def __init__(self, pid: int, rate: int, seconds: int) -> None:
        self._is_cut_short = threading.Event()
        self._deadline = time.monotonic() + seconds + _PATIENCE
        command = [py_spy_path(), "record", "--pid", str(pid), "--rate", str(rate)]
        command += ["--duration", str(seconds), "--nonblocking", "--idle", "--type-check"]
        command += ["--full-filenames", "--format", "chrometrace"]
        command += ["--output", f"/proc/self/fd/{_OUTPUT}"]
        (self._trace, trace_end), (self._errors, errors_end) = os.pipe(), os.pipe()
        self._started = clock.now() + _START_DELAY_NS
        try:
            self._pid = os.posix_spawnp(
                command[0],
                command,
                {"RUST_LOG": "off"},
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, errors_end, 2),
                    (os.POSIX_SPAWN_DUP2, trace_end, _OUTPUT),
                ],
                setsigmask=(),
            )
        except OSError:
            os.close(self._trace)
            os.close(self._errors)
            raise
        finally:
            os.close(trace_end)
            os.close(errors_end)
        # The courier gives way to the job. A sampler that did would see only the job's idle moments.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(self._pid, os.SCHED_OTHER, os.sched_param(0))
        self._lock, self._has_ended = threading.Lock(), False

    def cut_short(self) -> None:
        self._is_cut_short.set()
        self._signal(signal.SIGINT)

    def _signal(self, number: int) -> None:
        with self._lock:
            if not self._has_ended:
                os.kill(self._pid, number)

    def wait(self) -> Output:
        received = {self._trace: bytearray(), self._errors: bytearray()}
        unfinished = list(received)
        while unfinished:
            ready = select.select(unfinished, [], [], _LOOK_EVERY)[0]
            for pipe in ready:
                received[pipe] += (data := os.read(pipe, 1 << 16))
                if not data:
                    unfinished.remove(pipe)
                    os.close(pipe)
            if time.monotonic() > self._deadline:
                self._signal(signal.SIGKILL)
            elif self._is_cut_short.is_set() and not ready:
                self._signal(signal.SIGINT)  # it ignores one that comes before it has attached
        with self._lock:
            self._has_ended = True
        usage = os.wait4(self._pid, 0)[2]
        complaint = received[self._errors].decode(errors="replace").strip().partition("\n")[0]
        trace = bytes(received[self._trace])
        return Output(self._started, trace, complaint[:120], usage.ru_utime + usage.ru_stime)


def samples_in(output: Output) -> list[Sample]:
    """In order of time for each thread. A stack that stays the same is there only once."""
    try:
        events = _decode(output.trace)
    except (msgspec.DecodeError, UnicodeError):
        return []
    stacks: dict[int, list[Frame]] = {}
    samples = []
    for event, following in zip(events, [*events[1:], None], strict=False):
        stack = stacks.setdefault(event.tid, [])
        if event.ph == "B":
            stack.append(Frame(event.args.filename, event.args.line or 0, event.name))
        elif stack:
            stack.pop()
        if following is None or following.ts != event.ts or following.tid != event.tid:
            samples.append(Sample(output.started + event.ts * 1000, event.tid, tuple(stack)))
    return list(_with_lost_callers(samples))


def _with_lost_callers(samples: list[Sample]) -> Iterator[Sample]:
    """A stack that changes while it is read loses its outer frames, and that happens most in Python code.

    It gets the callers that its outermost function last had.
    """
    roots = collections.Counter(
        (s.thread, s.stack[0].file, s.stack[0].function) for s in samples if s.stack
    )
    root_of = {thread: root for (thread, *root), _ in reversed(roots.most_common())}
    whole: dict[int, list[tuple[Frame, ...]]] = collections.defaultdict(list)
    for sample in samples:
        _, thread, stack = sample
        if stack and [stack[0].file, stack[0].function] == root_of[thread]:
            whole[thread].append(stack)
        elif stack:
            callers = (
                known[:depth]
                for known in reversed(whole[thread][-_LOOKED_BACK:])
                for depth, frame in enumerate(known)
                if frame.file == stack[0].file and frame.function == stack[0].function
            )
            found = next(callers, None)
            sample = sample._replace(stack=found + stack if found else ())
        yield sample
