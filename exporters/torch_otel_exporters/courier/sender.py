"""Threads that empty a spool into OTLP endpoints."""

import math
import random
import threading
import time
from collections.abc import Callable

from ..otlp import otlp_proto, transport
from ..otlp.transport import Answer, Verdict
from ..records import METRICS, TRACES
from ..settings import Endpoint
from .spool import Batch, CountLoss, Spool

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.2, 30.0, 300.0
_ASK_AGAIN_AFTER = 60.0


class Sender:
    """Sends the spool's requests in order, and retries those that the endpoint may yet take.

    There is one thread for each signal, so that a dead metrics endpoint never holds up traces.

    With `keep_refused`, a refused request's file stays on disk for another try by hand.
    """

    def __init__(
        self,
        endpoints: dict[str, Endpoint],
        spool: Spool,
        count_loss: CountLoss,
        tell: Callable[..., None],
        keep_refused: bool = False,
    ) -> None:
        self.spool = spool
        self.delivered = dict.fromkeys(endpoints, 0)
        self.last_progress = time.monotonic()
        self._endpoints = dict(endpoints)
        self._count_loss, self._tell, self._keep_refused = count_loss, tell, keep_refused
        self._accepted: set[str] = set()  # the signals of which the endpoint has taken a request
        # For each that it has never taken, the items that it has turned away as unknown to it.
        self._turned_away: dict[str, int] = {}
        self._last_turned_away: dict[str, tuple[Answer, float]] = {}
        self._traces_failed_at = -math.inf
        self._down: dict[str, set[str]] = {}  # address -> signals that are failing
        self._hurry = {signal: threading.Event() for signal in endpoints}
        self._stopped = False
        for signal, endpoint in endpoints.items():
            threading.Thread(target=self._run, args=(signal, endpoint), daemon=True).start()

    def wants(self, signal: str) -> bool:
        return signal in self._endpoints

    def is_taken(self, signal: str) -> bool:
        """False if the backend seems to have no use for this signal."""
        return self.wants(signal) and signal not in self._turned_away

    def offer_every_signal(self) -> None:
        """Ask again now, also for those that the endpoint has lately turned away."""
        self._last_turned_away.clear()

    def hurry(self) -> None:
        """Cut short our own backoff; someone is waiting."""
        for event in self._hurry.values():
            event.set()

    def stop(self) -> None:
        with self.spool.changed:
            self._stopped = True
            self.spool.changed.notify_all()

    def _run(self, signal: str, endpoint: Endpoint) -> None:
        connection: transport.Transport | None = None
        pause = _FIRST_PAUSE
        while batch := self._next(signal):
            try:
                connection = connection or transport.connect(signal, endpoint)
                body = self.spool.read(batch)
                answer = self._unknown_signal(signal) or connection.send(body)
                if answer.verdict is Verdict.UNSUPPORTED and signal in self._accepted:
                    answer = answer._replace(verdict=Verdict.RETRY)  # as a proxy's, in a redeploy
                self._settle(batch, body, answer, endpoint)
            except Exception as error:
                answer = Answer(Verdict.REFUSED, f"it could not be sent: {type(error).__name__}")
                self._refuse(batch, answer, endpoint)
            if answer.verdict is Verdict.RETRY:
                batch.in_flight = False
                self._hurry[signal].clear()
                time.sleep(min(max(answer.retry_after, 0.1), _LONGEST_RETRY_AFTER))
                # Jitter keeps a thousand ranks from returning in step.
                self._hurry[signal].wait(pause * random.uniform(0.5, 1.0))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause, self.last_progress = _FIRST_PAUSE, time.monotonic()

    def _unknown_signal(self, signal: str) -> Answer | None:
        """The last answer, to a signal that a healthy endpoint turned away under a minute ago."""
        answer, asked_at = self._last_turned_away.get(signal, (None, -math.inf))
        is_healthy = time.monotonic() - self._traces_failed_at > _ASK_AGAIN_AFTER
        return answer if is_healthy and time.monotonic() - asked_at < _ASK_AGAIN_AFTER else None

    def _next(self, signal: str) -> Batch | None:
        with self.spool.changed:
            while not self._stopped:
                if batch := self.spool.take(signal):
                    return batch
                self.spool.changed.wait()
        return None

    def _settle(self, batch: Batch, body: bytes, answer: Answer, endpoint: Endpoint) -> None:
        signal = batch.signal
        self._note_reachability(signal, endpoint, answer)
        if signal == TRACES and answer.verdict in (Verdict.RETRY, Verdict.UNSUPPORTED):
            self._traces_failed_at = time.monotonic()
        if answer.verdict is Verdict.ACCEPTED:
            self._note_acceptance(signal, endpoint)
            self.delivered[signal] += batch.items - answer.rejected
            if answer.rejected:
                self._report_refusal(signal, answer.rejected, answer, endpoint)
            self.spool.remove(batch)
        elif answer.verdict is Verdict.TOO_LARGE and batch.items > 1:
            with self.spool.changed:
                halves = otlp_proto.halve(signal, body)
                self.spool.remove(batch)
                for index, half in enumerate(halves):
                    items = otlp_proto.count_items(signal, half)
                    self.spool.put(signal, half, items, batch.important, f"{batch.order}{index}")
        elif answer.verdict is Verdict.UNSUPPORTED and signal != TRACES:
            self._turned_away[signal] = self._turned_away.get(signal, 0) + batch.items
            if answer is not self._last_turned_away.get(signal, [None])[0]:
                self._last_turned_away[signal] = answer, time.monotonic()
            self._tell(
                f"{endpoint.address} takes no {signal} ({answer.cause}); metrics and logs "
                "that it does not take are dropped, and it is asked again once a minute",
                key=("unsupported", endpoint.address),
            )
            self.spool.remove(batch)
        elif answer.verdict is not Verdict.RETRY:
            self._refuse(batch, answer, endpoint)

    def _note_acceptance(self, signal: str, endpoint: Endpoint) -> None:
        self._accepted.add(signal)
        self._last_turned_away.pop(signal, None)
        if items := self._turned_away.pop(signal, 0):  # so it does take them, and they were lost
            if signal != METRICS or endpoint.wants_deltas:
                self._count_loss("refused", signal, items)
            self._tell(f"{endpoint.address} takes {signal} now")

    def _refuse(self, batch: Batch, answer: Answer, endpoint: Endpoint) -> None:
        self._report_refusal(batch.signal, batch.items, answer, endpoint)
        self.spool.remove(batch, keep_file=self._keep_refused)

    def _report_refusal(self, signal: str, items: int, answer: Answer, endpoint: Endpoint) -> None:
        self._count_loss("refused", signal, items)
        self._tell(
            f"{endpoint.address} refused {signal} ({answer.describe()}); "
            "later refusals for this cause, of any signal, are only counted",
            key=("refused", endpoint.address, answer.cause),
        )

    def _note_reachability(self, signal: str, endpoint: Endpoint, answer: Answer) -> None:
        with self.spool.changed:
            failing = self._down.setdefault(endpoint.address, set())
            if answer.verdict is Verdict.RETRY:
                if not failing:
                    message = f"{endpoint.address} is unreachable ({answer.describe()})"
                    self._tell(f"{message}; data waits in {self.spool.folder}", key=object())
                failing.add(signal)
            elif signal in failing:
                failing.discard(signal)
                self.hurry()
                if not failing:
                    self._tell(f"{endpoint.address} is back", key=object())
