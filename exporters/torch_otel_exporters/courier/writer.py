"""Encodes records and passes them to a run folder and to OTLP endpoints."""

from __future__ import annotations

import contextlib
import enum
import shlex
import sys
import threading
import time
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from .. import records
from ..descriptors import file_size_limit
from ..otlp import deltas, otlp_json
from ..records import LOGS, METRICS, TRACES, Attributes, LogRecord, Points, SpanRecord
from ..settings import CourierConfig
from .run_files import RunFiles
from .spool import Spool

if TYPE_CHECKING:
    from .sender import Sender

_SPANS_PER_REQUEST = 1000


class Occasion(enum.Enum):
    """Why a listener is asked to report."""

    ROUTINE = enum.auto()
    FLUSH = enum.auto()
    END = enum.auto()


class Listener(Protocol):
    """Hears all that a run folder would get, and sends spans of its own with `send_spans`."""

    def add_spans(self, resource: Attributes, spans: Sequence[SpanRecord]) -> None: ...

    def add_logs(self, resource: Attributes, logs: Sequence[LogRecord]) -> None: ...

    def set_totals(self, resource: Attributes, points: Points, start: int) -> None: ...

    def report(self, occasion: Occasion) -> None: ...

    def forget(self, resource: Attributes) -> None:
        """A worker with a resource of its own has ended."""


class Writer:
    """The way out for finished records, in the courier and on the command line.

    It writes the run folder itself, and puts requests in the spool for the sender's threads. It
    also counts what any of them loses, and prints their messages.
    """

    def __init__(
        self, config: CourierConfig, keep_refused: bool = False, file_prefix: str = ""
    ) -> None:
        self.losses = 0
        self._missed_totals = 0
        self.sender: Sender | None = None
        self.listener: Listener | None = None
        self.config = config
        self.sent_totals: deltas.Sent | None = None  # for an endpoint that wants deltas
        if METRICS in config.endpoints and config.endpoints[METRICS].wants_deltas:
            self.sent_totals = {}
        self._dropped: Points = {}
        self._told: set[Hashable] = set()
        self._lock = threading.Lock()
        self._files: RunFiles | None = None
        if config.run_folder:
            folder, limit = config.run_folder, config.run_folder_bytes
            self._files = RunFiles(folder, limit, self.count_loss, self.tell, file_prefix)
        if config.endpoints:
            from ..otlp import otlp_proto
            from .sender import Sender

            self._proto = otlp_proto
            spool = Spool(config.spool_folder, config.spool_bytes, self.count_loss, self.tell)
            self.sender = Sender(config.endpoints, spool, self.count_loss, self.tell, keep_refused)

    def tell(self, message: str, key: Hashable = None) -> None:
        """Print one line, once for each key (by default, once for each message)."""
        with self._lock:
            if (key or message) in self._told:
                return
            self._told.add(key or message)
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"torch-otel: {message}\n")
            sys.stderr.flush()

    def count_loss(self, reason: str, signal: str, items: int) -> None:
        if signal == METRICS and self.sent_totals is None:
            self._missed_totals += 1  # they are cumulative, so the next request makes up for it
            return
        with self._lock:
            self.losses += items
            labels = records.drop_labels(reason, signal)
            records.add_point(self._dropped, records.DROPPED_INSTRUMENT, labels, items)

    @property
    def failures(self) -> int:
        """Grows whenever anything fails to reach a destination."""
        return self.losses + self._missed_totals

    def take_losses(self) -> Points:
        with self._lock:
            dropped, self._dropped = self._dropped, {}
        return dropped

    def put_spans(
        self,
        resource: Attributes,
        spans: Sequence[SpanRecord],
        important: bool = False,
        is_sampled: bool = True,
    ) -> None:
        if self.listener and spans:
            self.listener.add_spans(resource, spans)
        sends = is_sampled and not self.config.app_sends_spans
        for first in range(0, len(spans), _SPANS_PER_REQUEST):
            self._put_some_spans(
                resource, spans[first : first + _SPANS_PER_REQUEST], important, sends
            )

    def _put_some_spans(
        self, resource: Attributes, spans: Sequence[SpanRecord], important: bool, sends: bool
    ) -> None:
        line = body = b""
        is_encoded = False
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if self._files:
                line = otlp_json.dumps(otlp_json.spans_request(resource, spans))
            if self.sender and self.sender.wants(TRACES) and sends:
                body = self._proto.encode_spans(resource, spans)
            is_encoded = True
        # Halving finds a span that cannot be encoded, and makes requests that fit in a file.
        if len(spans) > 1 and (not is_encoded or max(len(line), len(body)) >= file_size_limit()):
            self._put_some_spans(resource, spans[: len(spans) // 2], important, sends)
            self._put_some_spans(resource, spans[len(spans) // 2 :], important, sends)
        elif not is_encoded:
            self.count_loss("unencodable", TRACES, 1)
        else:
            if self._files and line:
                self._files.write(TRACES, line, len(spans), important)
            if self.sender and body:
                self.sender.spool.put(TRACES, body, len(spans), important)

    def send_spans(self, resource: Attributes, spans: Sequence[SpanRecord]) -> None:
        """For the endpoint alone."""
        if self.sender and self.sender.wants(TRACES) and spans:
            body = self._proto.encode_spans(resource, spans)
            self.sender.spool.put(TRACES, body, len(spans), True)

    def let_listener_report(self, occasion: Occasion) -> None:
        if self.listener:
            self.listener.report(occasion)

    def move_run_folder(self, folder: str) -> None:
        if self._files:
            self._files.move(folder)

    def show_alive(self, is_alive: bool) -> None:
        """Tell a report on the run folder whether the job still runs."""
        if self._files:
            self._files.show_alive(is_alive)

    def put_logs(self, resource: Attributes, logs: Sequence[LogRecord]) -> None:
        if self.listener:
            self.listener.add_logs(resource, logs)
        self.put_json(LOGS, otlp_json.logs_request(resource, logs))

    def keep_logs(
        self, resource: Attributes, logs: Sequence[LogRecord], important: bool = False
    ) -> None:
        """They are not sent as log records."""
        if self.listener:
            self.listener.add_logs(resource, logs)
        if self._files:
            line = otlp_json.dumps(otlp_json.logs_request(resource, logs))
            self._files.write(LOGS, line, len(logs), important)

    def put_points(
        self, resource: Attributes, points: Points, start: int, unsent: Points | None = None
    ) -> None:
        """If the app has sent some of them itself, `unsent` are the others."""
        if self.listener:
            self.listener.set_totals(resource, points, start)
        request = otlp_json.metrics_request(resource, points, start, time.time_ns())
        self._keep_json(METRICS, request)
        if unsent is None:
            self._send_json(METRICS, request)
        elif unsent:
            self._send_json(
                METRICS, otlp_json.metrics_request(resource, unsent, start, time.time_ns())
            )

    def keep_latest_points(self, resource: Attributes, points: Points, start: int) -> None:
        """They are not sent as metrics, and in the run folder they replace the last such."""
        if self.listener:
            self.listener.set_totals(resource, points, start)
        if self._files:
            request = otlp_json.metrics_request(resource, points, start, time.time_ns())
            self._files.replace_latest(otlp_json.dumps(request))

    def put_json(self, signal: str, request: dict[str, Any]) -> None:
        self._keep_json(signal, request)
        self._send_json(signal, request)

    def _keep_json(self, signal: str, request: dict[str, Any]) -> None:
        if self._files:
            line = otlp_json.dumps(request)
            self._files.write(signal, line, line.count(b'"severityNumber"'), False)

    def _send_json(self, signal: str, request: dict[str, Any]) -> None:
        if self.sender and self.sender.wants(signal):
            if signal == METRICS and self.sent_totals is not None:
                deltas.to_deltas(request, self.sent_totals)
            body = self._proto.from_json(signal, request)
            self.sender.spool.put(signal, body, self._proto.count_items(signal, body), False)

    def wait(self, patience: float, max_bytes: int = 0) -> bool:
        """Wait for the spool to shrink, until `patience` seconds pass with no progress."""
        sender, began = self.sender, time.monotonic()
        while sender and sender.spool.size > max_bytes:
            if time.monotonic() - max(began, sender.last_progress) > patience:
                return False
            with sender.spool.changed:
                sender.spool.changed.wait(0.05)
        return True

    def close(self) -> bool:
        """Stop sending, and say where the rest is. True if there is no rest."""
        if self.sender is None:
            return True
        self.sender.stop()
        spool = self.sender.spool
        left = spool.waiting()
        on_disk = [batch for batch in left if batch.body is None]
        lost = sum(b.items for b in left if b.body is not None and b.signal == TRACES)
        if on_disk:
            spans = sum(batch.items for batch in on_disk if batch.signal == TRACES)
            what = f"{spans} spans" if spans else "some metrics or logs"
            command = f"torch-otel send {shlex.quote(spool.folder)}"
            self.tell(f"{what} were not delivered; send them later with: {command}")
        if lost:
            self.tell(f"{lost} spans could be neither delivered nor written to the spool")
        spool.close()
        return not left
