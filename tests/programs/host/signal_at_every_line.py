"""Has a signal handler raise at each line of ours in turn, and prints the lines that hid it."""

import contextlib
import os
import signal
import sys

import torch

import torch_otel
import torch_otel_exporters
from torch_otel.core import session

OURS = tuple(os.path.dirname(module.__file__) for module in (torch_otel, torch_otel_exporters))
KINDS = (TimeoutError, ValueError, KeyError, IndexError, AttributeError, RuntimeError, TypeError)


class Failure(Exception):
    pass


def work():
    with torch_otel.step(), torch_otel.span("work", {"sizes": [1, 2.0], "loss": torch.ones(1)}):
        pass
    with contextlib.suppress(Failure), torch_otel.step(), torch_otel.span("failing"):
        raise Failure
    torch_otel.flush(0)


def run_traced(at_line):
    def trace(frame, event, _):
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(OURS) else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)


def is_hidden(place, kind):
    raised = []

    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # as timeout helpers restore the old one
        raised.append(kind())
        raise raised[0]

    signal.signal(signal.SIGUSR1, handler)
    try:
        run_traced(lambda here: here == place and signal.raise_signal(signal.SIGUSR1))
    except kind as error:
        return error is not raised[0]
    return bool(raised)


# A trace function can raise where no signal can, and so leave a lock held. The background thread
# would then wait for that lock, and each flush for that thread, so the thread is kept asleep.
session._ONE_SECOND = 10**6
torch_otel.instrument(span_budget=1)
work()
places = set()
run_traced(places.add)
hidden = [place for place in sorted(places) for kind in KINDS if is_hidden(place, kind)]
print(len(places), sorted(set(hidden)), flush=True)
os._exit(0)
