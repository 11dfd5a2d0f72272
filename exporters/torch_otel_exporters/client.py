"""The job's side of the courier: start it, feed it, restart it, and never wait on it."""

from __future__ import annotations

import ctypes
import operator
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import children, journal, records
from .descriptors import OwnedFile, move_high, warn
from .job_signals import reraise_if_from_handler, suppress
from .journal import LIMIT, ROUTINE_LIMIT, Journal, Kind, encode_frame
from .records import LOGS, TRACES, Attributes, LogRecord, Points, SpanRecord
from .settings import LONGEST_STAY, CourierConfig, CourierSetup
from .shared_memory import memory_file

MAX_RESTARTS = 5
_CHECK_INTERVAL = 0.25
_PATIENCE = 10.0  # for a courier that shows no sign of work; six times this for its start
# A longer gap between checks means that the job was suspended, which is not its courier's fault.
_LONGEST_GAP = 1.5
_SPANS_PER_FRAME = 256
# Looking up an enum's member costs as much as a function call.
_OPEN, _SPANS, _IMPORTANT_SPANS = Kind.OPEN, Kind.SPANS, Kind.IMPORTANT_SPANS
_SPAN_ID = operator.attrgetter("span_id")
_clients: set[CourierClient] = set()  # those that a fork turns into workers


class CourierClient:
    """A handle on a courier process. Safe to use from any thread and from forked children.

    A *worker* is a process that feeds its parent's courier and starts none: a forked child, or
    one that is given the parent's journal as `shared`.

    `watcher` names a class ("module:name") that the courier builds with `watcher_descriptor` and
    the job's pid; see the `Watcher` protocol. That descriptor is the client's from then on, and `close` closes it.
    """

    def __init__(
        self,
        config: CourierConfig,
        resource: Attributes,
        *,
        run_id: str = "",
        watcher: str | None = None,
        watcher_descriptor: int | None = None,
        shared: Journal | None = None,
    ) -> None:
        self.config = config
        self.is_worker = shared is not None
        self._resource = resource
        self.journal = shared or Journal.create(run_id)
        self._pid = os.getpid()
        self._process: children.Child | None = None
        self._exit_pipe: OwnedFile | None = None  # it closes when the job ends
        self._open: set[int] = set()  # the ids of the spans that the courier holds open
        self._unsent: Points = {}
        self._lock = self.journal.lock  # one lock for both, so there is no order to get wrong
        self._usable, self._outlives_close = True, False
        self._said: set[str] = set()
        self._restarts = self._heartbeat = self._losses_seen = self._drops = 0
        self._silent = 0.0  # seconds since the courier's heartbeat last changed
        self._next_check = time.monotonic() + _CHECK_INTERVAL
        self._files: list[OwnedFile] = [self.journal]  # all that a new courier inherits
        if shared is None:
            self._watcher, self._watched = watcher, None
            self._name = f"{self._pid}-{os.urandom(3).hex()}"
            self._checkpoints = OwnedFile(memory_file("torch-otel-checkpoints", 0))
            self._files.append(self._checkpoints)
            if watcher_descriptor is not None:
                self._watched = OwnedFile(watcher_descriptor)
                self._files.append(self._watched)
            try:
                self._start()
            except OSError:
                reraise_if_from_handler()
                self._stop()
                raise
        _clients.add(self)
        self._send(Kind.RESOURCE, resource, 2 * LIMIT)

    def set_resource(self, resource: Attributes) -> None:
        self._resource = resource
        self._send(Kind.RESOURCE, resource)

    def rename_run(self, run_id: str, run_folder: str | None) -> None:
        self.journal.run_id, self.config = run_id, self.config._replace(run_folder=run_folder)
        if run_folder:
            self._send(Kind.RUN_FOLDER, run_folder, 2 * LIMIT)

    def open_span(self, span: SpanRecord, important: bool = False) -> None:
        """Tell the courier of a running span, which it ends as interrupted if we never do."""
        self._open.add(span.span_id)
        if not self._send(_OPEN, span.pack(), LIMIT if important else ROUTINE_LIMIT):
            self._open.discard(span.span_id)

    def end_spans(self, spans: Sequence[SpanRecord], important: bool = False) -> None:
        kind, limit = (_IMPORTANT_SPANS, LIMIT) if important else (_SPANS, ROUTINE_LIMIT)
        if len(spans) == 1:
            packed = [spans[0].pack()]
        else:
            # Under `ulimit -f`, spans together could be larger than a file may be.
            most = 1 if self.journal.header[journal.LIMITED] else _SPANS_PER_FRAME
            if not 0 < len(spans) <= most:
                for first in range(0, len(spans), most):
                    self.end_spans(spans[first : first + most], important)
                return
            packed = [span.pack() if span.events or span.links else span[:] for span in spans]
        if not self._send(kind, packed, limit):
            self.count_dropped(TRACES, len(spans))
            if opened := [span.span_id for span in spans if span.span_id in self._open]:
                self._send(Kind.FORGET, opened)
        self._open.difference_update(map(_SPAN_ID, spans))

    def keep_unsampled(self, span: SpanRecord) -> None:
        if not self._send(Kind.UNSAMPLED_SPAN, span.pack()):
            self.count_dropped(TRACES, 1)

    def add_points(self, points: Points) -> None:
        """Hand over what was measured since the last call. What does not fit goes next time."""
        with self._lock:
            records.add_points(self._unsent, points)
            # Taken out first, so that an exception in between cannot have them sent twice.
            taken, self._unsent = self._unsent, {}
            if taken and not self._send(Kind.POINTS, records.pack_points(taken)):
                records.add_points(self._unsent, taken)

    def keep_records(self, logs: Sequence[LogRecord], at_once: bool = False) -> None:
        send = self._send_and_wake if at_once else self._send
        for record in logs:
            if not send(Kind.FOLDER_LOGS, [tuple(record)], ROUTINE_LIMIT):
                self.count_dropped(LOGS, 1)

    def run_task(self, command: list[str]) -> bool:
        """Have the courier run a command whose output is frames of spans."""
        return self._send_and_wake(Kind.TASK, command)

    def send_if_exit_is_clean(self, span: SpanRecord) -> None:
        """For an exit hook, which cannot know the status. The courier then outlives `close`.

        The C library hands the status to a function of our choice as the process ends. `fputc`
        takes the right arguments, and writes it into the courier's stdin.
        """
        libc = ctypes.CDLL(None)
        if self._exit_pipe and self._exit_pipe.is_intact() and hasattr(libc, "on_exit"):
            libc.fdopen.restype = ctypes.c_void_p
            if stream := libc.fdopen(move_high(os.dup(self._exit_pipe.descriptor)), b"w"):
                libc.on_exit(libc.fputc, ctypes.c_void_p(stream))
                self._outlives_close = self._send(Kind.IF_EXIT_IS_CLEAN, span.pack(), 2 * LIMIT)

    def count_dropped(self, signal_name: str, count: int) -> None:
        reason = "queue_full" if self._usable else "courier_gone"
        labels = records.drop_labels(reason, signal_name)
        with self._lock:
            self._drops += count
            records.add_point(self._unsent, records.DROPPED_INSTRUMENT, labels, count)
        if self.is_worker and self.journal.header[journal.FINISHED]:
            self._warn_once(
                "this worker exported through its parent, which has ended, so export is off here"
            )

    def ship_now(self) -> None:
        """A flush that is not waited for."""
        self._send_and_wake(Kind.FLUSH, None, 2 * LIMIT)

    def flush(self, timeout: float) -> bool:
        """True only if everything since the last flush has reached every destination."""
        deadline = time.monotonic() + timeout
        header, drain = self.journal.header, self.journal.drain
        self.add_points({})
        if not (self._reopen_closed_files() and self._wait(drain, deadline)):
            return False
        before = self.journal.end()
        if not self._send_and_wake(Kind.FLUSH, None, 2 * LIMIT):
            return False
        if not self._wait(lambda: drain() and header[journal.SETTLED] > before, deadline):
            return False
        losses = header[journal.LOSSES] + self._drops
        complete, self._losses_seen = losses == self._losses_seen, losses
        return complete

    def close(self, timeout: float | None = None) -> None:
        """Let the courier finish, waiting for it no longer than the exit timeout."""
        timeout = self.config.exit_timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        self._next_check = 0.0
        self.supervise()
        if self._process:
            self._process.send_signal(signal.SIGCONT)
        if self._outlives_close and self._pid != 1:
            self.flush(timeout)
            return
        self.add_points({})
        self._wait(self.journal.drain, deadline)
        process = self._process
        self._stop(deadline)
        _clients.discard(self)
        if self._pid == 1:  # the container ends with us. The courier stays only while data moves.
            deadline += LONGEST_STAY
        while process and process.poll() is None and time.monotonic() < deadline - 0.05:
            time.sleep(0.002)
        if self._drops:
            self._warn_once(f"{self._drops} spans or log records never left the job")

    def supervise(self) -> None:
        """Restart a courier that died or stopped. Cheap enough to call often."""
        now = time.monotonic()
        if now < self._next_check:
            return
        gap = min(now - self._next_check + _CHECK_INTERVAL, _LONGEST_GAP)
        self._next_check = now + _CHECK_INTERVAL
        with self._lock:
            if self.is_worker and self.journal.header[journal.FINISHED]:
                self._stop()
            if self._reopen_closed_files() and self._process is not None:
                heartbeat = self.journal.header[journal.HEARTBEAT]
                self._silent = self._silent + gap if heartbeat == self._heartbeat else 0
                self._heartbeat = heartbeat
                if self._silent >= (_PATIENCE if heartbeat else 6 * _PATIENCE):
                    self._process.send_signal(signal.SIGKILL)
                if self._process.poll() is not None:
                    self._restart(self._process)
            self._count_lost_spans(self.journal.discard_waiting(everything=False))
            self.journal.drain()

    def _wait(self, is_done: Callable[[], bool], deadline: float) -> bool:
        while not is_done():
            if time.monotonic() >= deadline or not self._usable:
                return False
            time.sleep(0.002)
            self.supervise()
        return True

    def _send(self, kind: int, payload: Any, limit: int = LIMIT) -> bool:
        if time.monotonic() >= self._next_check:
            self.supervise()
        frame = encode_frame(kind, payload, self._pid)
        if self._usable and self.journal.append(frame, limit):
            if self.is_worker and len(self.journal.waiting) == 1:
                # Under `ulimit -f` the frame found no room, and a worker may exit without a flush.
                self._wait(self.journal.drain, time.monotonic() + self.config.exit_timeout)
            return True
        if not self.journal.could_hold(frame):
            self._warn_once("the file size limit (ulimit -f) is too small, so telemetry is dropped")
        return self._reopen_closed_files() and self.journal.append(frame, limit)

    def _send_and_wake(self, kind: int, payload: Any, limit: int = LIMIT) -> bool:
        """Otherwise the courier sleeps until its next shipment."""
        is_sent, courier = self._send(kind, payload, limit), self.journal.header[journal.COURIER]
        if is_sent and courier and not self.journal.header[journal.FINISHED]:
            with suppress(OSError):
                os.kill(courier, children.WAKE_SIGNAL)
        return is_sent

    def _reopen_closed_files(self) -> bool:
        """Get back from the courier any file that the program has closed. True if export is on."""
        with self._lock:
            pid = self.journal.header[journal.COURIER]
            if self._usable and not all(f.is_intact() or f.reopen_from(pid) for f in self._files):
                self._warn_once(
                    "the program closed the files through which we export, so export is off"
                )
                self._stop()
            return self._usable

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def _start(self) -> None:
        setup = CourierSetup(
            self.config,
            self._resource,
            self.journal.descriptor,
            self._checkpoints.descriptor,
            self._watcher,
            self._watched.descriptor if self._watched else None,
            f"{self._name}{self._restarts}",
        ).dumps()
        # The setup holds credentials, so it goes through a file in memory and not through argv.
        setup_file = OwnedFile(memory_file("torch-otel-setup", len(setup)))
        reading, self._exit_pipe = (OwnedFile(move_high(end)) for end in os.pipe())
        try:
            os.pwrite(setup_file.descriptor, setup, 0)
            self._process = children.spawn_detached(
                children.module_command(
                    "torch_otel_exporters.courier.main", str(setup_file.descriptor), str(self._pid)
                ),
                stdin=reading.descriptor,
                pass_fds=[file.descriptor for file in (setup_file, *self._files)],
            )
            self.journal.header[journal.COURIER] = self._process.pid
        finally:
            setup_file.close()
            reading.close()

    def _restart(self, dead: children.Child) -> None:
        self._close_exit_pipe()
        self._silent = 0
        self._restarts += 1
        if self._restarts <= MAX_RESTARTS:
            # The new courier repeats the old one's task, so that must stop. A live process with
            # the old one's number is a stranger.
            if not children.is_alive(dead.pid):
                with suppress(OSError):
                    os.killpg(dead.pid, signal.SIGKILL)
            with suppress(OSError):
                self._start()
                warn("the export process died or hung, and was restarted")
                return
        self._usable = False
        self.journal.header[journal.FINISHED] = 1
        frames, offset = self.journal.read(self.journal.header[journal.COMMITTED])
        while frames:
            self._count_lost_spans(frames)
            frames, offset = self.journal.read(offset)
        self._stop()
        warn(
            f"the export process has crashed {self._restarts} times. "
            "No more telemetry will be sent; your job is unaffected"
        )

    def _count_lost_spans(self, frames: list[journal.Frame]) -> None:
        ended = (frame for frame in frames if frame.kind in (_SPANS, _IMPORTANT_SPANS))
        if count := sum(len(frame.payload) for frame in ended):
            self.count_dropped(TRACES, count)

    def _stop(self, deadline: float = 0.0) -> None:
        """Send no more, and close our files. Given a deadline, the courier finishes by then."""
        with self._lock:
            self._usable, self._process = False, None
            if deadline and not self.is_worker:
                self.journal.header[journal.DEADLINE] = int(deadline * 1e9)
            self._count_lost_spans(self.journal.discard_waiting(everything=True))
            self._close_exit_pipe()
            for file in self._files:
                file.close()

    def _close_exit_pipe(self) -> None:
        if self._exit_pipe:
            self._exit_pipe.close()

    def _become_worker(self) -> None:
        self._process, self._pid, self.is_worker = None, os.getpid(), True
        self.journal.reset()
        self._lock = self.journal.lock
        self._open, self._unsent = set(), {}
        self._drops, self._losses_seen = 0, self.journal.header[journal.LOSSES]
        self._close_exit_pipe()  # while a worker holds it, the courier cannot see the job exec


def _after_fork() -> None:
    for client in list(_clients):
        client._become_worker()


os.register_at_fork(after_in_child=_after_fork)
