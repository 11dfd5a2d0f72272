"""Takes 100 steps with a span in each, forks inside a span of the next, and is killed there."""

import contextlib
import os
import signal
import sys

import torch

import torch_otel

torch_otel.instrument(span_budget=0)
is_automatic = sys.argv[1] == "automatic"
optimizer = is_automatic and torch.optim.SGD([torch.ones(1, requires_grad=True)])
for number in range(101):
    with contextlib.nullcontext() if is_automatic else torch_otel.step():
        with torch_otel.span("load"):
            pass
        if number == 100:
            with torch_otel.span("work"):
                if os.fork():
                    os.wait()
                    os.kill(os.getpid(), signal.SIGKILL)
                with torch_otel.span("in the child"):
                    pass
            os._exit(0)
        if optimizer:
            optimizer.step()
