"""The courier process: reads the journal until the job ends, then delivers what is left."""

import contextlib
import fcntl
import importlib
import os
import select
import signal
import struct
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from .. import journal
from ..children import EXIT_CODE, STOP_SIGNALS, WAKE_SIGNAL, Detached, stat_field
from ..journal import Journal, Kind
from ..settings import LONGEST_STAY, CourierConfig, CourierSetup
from . import abandoned_spools
from .batcher import Batcher
from .checkpoint import Checkpoint, CheckpointFile
from .spool import Batch
from .writer import Occasion, Writer

_POLL_INTERVAL, _POLL_DURING_FLUSH = 0.05, 0.005
_SHIP_INTERVAL = 0.5
_ATTEMPTS_TO_COUNT_LOSSES = 4  # on a full disk, every attempt can lose something more
# From linux/pidfd.h. Of `struct pidfd_info`, we use its mask and its exit status.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")


class JobProcess:
    """Tells whether the job still runs. The job holds the other end of the courier's stdin."""

    def __init__(self, source: Journal, wake_ups: Sequence[int] = (), pidfd: int = -1) -> None:
        """Input on the descriptors in `wake_ups` cuts a wait short."""
        self._pid, self._inode = source.header[journal.OWNER], source.inode
        self._process = Detached(self._pid)
        self._watched, self._next_look = [0, *wake_ups], 0.0
        self._pidfd = pidfd

    def is_alive(self, wait: float) -> bool:
        ready = select.select(self._watched, [], [], wait)[0]
        for wake_up in filter(None, ready):
            os.read(wake_up, 4096)
        # The pipe closes when the job exits or execs, but also when it closes its descriptors.
        if 0 in ready:
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + 1.0
                if not self._maps_journal():
                    return False
            time.sleep(min(wait, _POLL_INTERVAL))
        return self._process.poll() is None  # a child of the job may still hold the pipe

    def fatal_signal(self) -> str:
        """Before Linux 6.15, it is known only until the launcher has collected the exit status."""
        with contextlib.suppress(ValueError):
            status = int(stat_field(self._pid, EXIT_CODE) or self._collected_status())
            return signal.Signals(status & 0x7F).name
        return ""

    def _collected_status(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            question = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            known, status = _PIDFD_INFO.unpack(fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, question))
            return status if known & _PIDFD_INFO_EXIT else 0
        return 0

    def _maps_journal(self) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/maps", errors="ignore") as maps:
            return any(journal.NAME in line and f" {self._inode} " in line for line in maps)
        return True


class Loop:
    """The courier's main thread: reads the journal, ships on a schedule and answers flushes."""

    def __init__(
        self, source: Journal, batcher: Batcher, checkpoints: CheckpointFile, config: CourierConfig
    ) -> None:
        self._journal, self._batcher, self._config = source, batcher, config
        self._writer, self._checkpoints = batcher.writer, checkpoints
        self._offset = source.header[journal.COMMITTED]
        if checkpoint := self._checkpoints.load():
            self._offset = checkpoint.offset
            batcher.restore(checkpoint.batcher)
        self._earlier_losses = source.header[journal.LOSSES]
        # A predecessor may have read a flush and died before it could answer.
        self._flush_wanted = source.header[journal.HEARTBEAT] > 0
        # Flushes under way: the journal offset that each covers, and the requests it waits for.
        self._flushes: list[tuple[int, set[Batch]]] = []

    def run(self, wake_up: int, pidfd: int) -> None:
        header, job = self._journal.header, JobProcess(self._journal, [wake_up], pidfd)
        next_shipment = time.monotonic() + _SHIP_INTERVAL
        next_points = time.monotonic() + self._config.metric_interval
        wait = 0.0
        while job.is_alive(wait) and not header[journal.DEADLINE]:
            busy = self._work()
            now = time.monotonic()
            if now >= next_shipment + _SHIP_INTERVAL * busy:  # with all that is waiting, if it can
                next_shipment = now + _SHIP_INTERVAL
                self._look_after_job()
            if now >= next_points:
                next_points = now + self._config.metric_interval
                self._ship_with_points()
            self._answer_flushes()
            self._writer.show_alive(True)
            wait = 0.0 if busy else self._seconds_to_sleep(min(next_shipment, next_points))
        self._finish(job.fatal_signal())

    def _seconds_to_sleep(self, due: float) -> float:
        """As long as it can: each time that it wakes, the courier runs with cold caches."""
        if self._flushes:
            return _POLL_DURING_FLUSH
        if self._batcher.tasks or self._journal.header[journal.LIMITED]:
            return _POLL_INTERVAL
        return max(0.0, due - time.monotonic())

    def _work(self) -> bool:
        """Take in what is waiting. True if there may be more."""
        header = self._journal.header
        header[journal.HEARTBEAT] += 1
        self._batcher.follow_clock()
        before, end = self._offset, self._journal.end()
        frames, self._offset = self._journal.read(before)
        for frame in frames:
            if frame.kind == Kind.FLUSH:
                self._flush_wanted = True
            else:
                self._batcher.handle(frame)
        task_is_printing = self._batcher.run_tasks()
        can_make_room = header[journal.NEEDS_ROOM] and self._offset > header[journal.COMMITTED]
        if self._batcher.is_full() or can_make_room:
            self._ship()
        return task_is_printing or before < self._offset < end

    def _ship(self) -> None:
        self._batcher.ship_spans()
        self._checkpoints.save(Checkpoint(self._offset, self._batcher.state()))
        self._journal.header[journal.LOSSES] = self._earlier_losses + self._writer.failures
        self._journal.commit(self._offset)

    def _ship_with_points(self) -> None:
        self._ship()  # saves the totals first, so that a successor's are never lower
        self._batcher.ship_points()
        if self._writer.sent_totals is not None:  # or a successor would send these deltas again
            self._checkpoints.save(Checkpoint(self._offset, self._batcher.state()))

    def _look_after_job(self) -> None:
        dead = self._batcher.dead_workers()
        end = self._journal.end()
        if dead and self._offset == end:  # or the ends of their spans may still be unread
            self._batcher.interrupt_open_spans(dead, time.time_ns())
        self._batcher.take_observations()
        self._ship()
        self._batcher.keep_latest_points()
        if end - self._offset < 1 << 16:
            self._batcher.inspect()
        self._writer.let_listener_report(Occasion.ROUTINE)

    def _answer_flushes(self) -> None:
        sender = self._writer.sender
        if self._flush_wanted and not self._batcher.tasks:
            self._flush_wanted = False
            self._batcher.take_observations(at_once=True)
            self._ship_with_points()
            self._writer.let_listener_report(Occasion.FLUSH)
            self._writer.show_alive(True)
            self._flushes.append((self._offset, set(sender.spool.waiting() if sender else ())))
            del self._flushes[:-16]
            if sender:
                sender.hurry()
        while self._flushes:
            offset, batches = self._flushes[0]
            if sender and sender.spool.holds_any(batches):
                return
            self._journal.header[journal.LOSSES] = self._earlier_losses + self._writer.failures
            self._journal.header[journal.SETTLED] = offset
            del self._flushes[0]

    def _finish(self, fatal_signal: str) -> None:
        self._journal.header[journal.FINISHED] = 1
        self._batcher.follow_clock()
        ended_at, began = time.time_ns(), time.monotonic()
        patience = self._config.exit_timeout
        end = self._journal.end()
        while self._offset < end:
            before = self._offset
            self._work()
            if self._offset == before:  # the job died in the middle of a write
                break
        if select.select([0], [], [], 0)[0] and os.read(0, 1) == b"\0":
            self._batcher.note_clean_exit()
        self._batcher.take_observations(at_once=True, ending=fatal_signal)
        self._batcher.interrupt_open_spans(None, ended_at, fatal_signal)
        self._batcher.inspect(job_is_alive=False)
        if self._writer.sender:
            self._writer.sender.offer_every_signal()
        self._ship_with_points()
        self._batcher.note_end(bool(self._journal.header[journal.DEADLINE]))
        self._writer.show_alive(False)
        while self._batcher.tasks and time.monotonic() - began < LONGEST_STAY:
            if not self._batcher.run_tasks():
                time.sleep(0.01)
            if self._batcher.is_full() or not self._batcher.tasks:
                self._batcher.ship_spans()
        self._writer.let_listener_report(Occasion.END)
        # Leave time to say where the rest is before the job stops waiting.
        deadline = self._journal.header[journal.DEADLINE] / 1e9 or began + patience
        deadline -= min(0.4, patience / 3)
        self._deliver_rest(max(deadline, time.monotonic() + min(1.0, patience / 2)), began)
        self._report_losses(deadline, began)
        self._writer.close()

    def _report_losses(self, deadline: float, began: float) -> None:
        """Writing the count can push more out of a full folder, and then it is written again."""
        reported = 0
        for _ in range(_ATTEMPTS_TO_COUNT_LOSSES):
            if self._writer.losses > reported:
                reported = self._writer.losses
                self._ship_with_points()
                self._deliver_rest(deadline, began)
        if losses := self._writer.losses:
            self._writer.tell(f"{losses} spans or log records were dropped; see torch_otel.dropped")

    def _deliver_rest(self, deadline: float, began: float) -> None:
        sender = self._writer.sender
        while sender and sender.spool.size:
            now = time.monotonic()
            # An endpoint that is keeping up gets the whole backlog, though the job has left.
            flowing = now - sender.last_progress < 1.0 and now - began < LONGEST_STAY
            if now >= deadline and not flowing:
                return
            sender.hurry()
            time.sleep(0.005)


def _enforce_deadline(source: Journal, exit_timeout: float) -> None:
    """On a thread of its own, because the main one can be stuck on a dead file system."""
    job = JobProcess(source)
    while job.is_alive(1.0) and not source.header[journal.DEADLINE]:
        pass
    time.sleep(LONGEST_STAY + exit_timeout + 5)
    os._exit(1)


def _wake_on_signals() -> int:
    """A descriptor that gets input when the job asks for something, or dies."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in (WAKE_SIGNAL, signal.SIGCONT):
        signal.signal(number, lambda *_: None)
    return reading


def _continue_when_job_ends() -> None:
    """Have the kernel send SIGCONT when our stdin closes, in case we have been stopped."""
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)


def _class_named(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def main() -> None:
    """The arguments are the descriptor of the setup, and the job's pid."""
    # A scheduler signals every process of a job, but the courier must outlast the others.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(AttributeError, OSError):
        _continue_when_job_ends()
    with contextlib.suppress(AttributeError, OSError):  # on waking, it takes no CPU from the job
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with open(int(sys.argv[1]), "rb") as file:
        setup = CourierSetup.loads(file.read())
    source = Journal(setup.journal)
    arguments = (source, setup.config.exit_timeout)
    threading.Thread(target=_enforce_deadline, args=arguments, daemon=True).start()
    checkpoints = CheckpointFile(setup.checkpoints, source.header)
    watcher, job, pidfd = None, int(sys.argv[2]), -1
    with contextlib.suppress(AttributeError, OSError):
        pidfd = os.pidfd_open(job)
    if setup.watcher:
        watcher = _class_named(setup.watcher)(setup.watcher_descriptor, job)
    writer = Writer(setup.config, file_prefix=setup.file_prefix)
    if setup.config.listener:
        writer.listener = _class_named(setup.config.listener)(writer.send_spans)
    if writer.sender:
        abandoned_spools.prune(setup.config.spool_folder, setup.config.spool_bytes, writer.tell)
    batcher = Batcher(writer, job, setup.resource, watcher)
    Loop(source, batcher, checkpoints, setup.config).run(_wake_on_signals(), pidfd)
    os._exit(0)  # a sender may be stuck in a request
