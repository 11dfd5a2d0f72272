"""Raises SIGTERM while it holds a lock that a flush needs, as a signal handler might."""

import signal

import torch_otel
from torch_otel.core import active

torch_otel.instrument()
with torch_otel.step():
    pass
with active.session.services.steps.ledger._lock:
    signal.raise_signal(signal.SIGTERM)
