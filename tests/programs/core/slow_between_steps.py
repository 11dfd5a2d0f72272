"""Rank 1 is slow before each step, and rank 0 waits for it in the step or before it."""

import sys
import time

import torch
import torch.distributed as dist

import torch_otel

torch_otel.instrument()
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # which waits for the tap
dist.init_process_group("gloo")
for _ in range(30):
    time.sleep(0.15 * dist.get_rank())
    if sys.argv[1] == "barrier":
        dist.barrier()
    elif sys.argv[1] == "request":
        dist.broadcast(torch.ones(1), 1)
    with torch_otel.step():
        time.sleep(0.02)
        dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
