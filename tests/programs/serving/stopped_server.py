"""Serves one request, and then lets a signal end it, as uvicorn does after its shutdown."""

import signal
import sys

from opentelemetry import trace

import torch_otel

torch_otel.instrument()
with torch_otel.step():
    trace.get_current_span().set_attribute("http.route", "/predict")
torch_otel.flush(120)
signal.raise_signal(signal.Signals[sys.argv[1]])
