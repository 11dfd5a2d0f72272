"""Trains in a thread, and is then shut down and killed, as a worker of Ray Train is."""

import contextlib
import os
import signal
import sys
import threading

import torch
import torch.distributed as dist

import torch_otel

torch_otel.instrument()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
ending, has_trained = sys.argv[1], threading.Event()
weight = torch.nn.Parameter(torch.ones(1))


def train():
    optimizer = torch.optim.SGD([weight])
    for _ in range(5):
        with torch_otel.step() if "explicit" in sys.argv else contextlib.nullcontext():
            optimizer.step()
    has_trained.set()
    if ending == "is stuck":
        threading.Event().wait()
    try:
        if ending == "raises":
            raise ValueError("a bad batch")
    finally:
        torch_otel.flush(120)
    if ending == "raises after a flush":
        dist.all_reduce(torch.ones(1))
        raise ValueError("a bad batch")


def start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments)
    thread.start()
    return thread


training = start(train)
has_trained.wait()
(start(torch_otel.flush, 120) if ending == "is stuck" else training).join()
dist.destroy_process_group()
if ending == "is used again":
    start(train).join()
    with torch_otel.step():
        pass
os.kill(os.getpid(), signal.SIGKILL)
