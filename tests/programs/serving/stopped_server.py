"""Serves two requests, and then lets a signal end it, as uvicorn does after its shutdown."""

import signal
import sys

from opentelemetry import trace

import torch_otel

torch_otel.instrument()
for is_flushed in (True, False):
    with torch_otel.step():
        trace.get_current_span().set_attribute("http.route", "/predict")
    if is_flushed:
        torch_otel.flush(120)
signal.raise_signal(signal.Signals[sys.argv[1]])
