"""Three gloo ranks. In step 12 of the first attempt, rank 1 does what the argument says."""

import ctypes
import datetime
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

import torch_otel

fault, attempt = sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"]
torch_otel.instrument()
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
group = dist.new_group(timeout=datetime.timedelta(seconds=8 if fault == "compile" else 600))
weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], lr=0.1)
secret = "a local value"


class NeverSaved:
    def __reduce__(self):
        time.sleep(600)


def loss_of(x):
    return x.sum()


def stuck_backend(*_):
    store.set("compiling", "")
    time.sleep(600)


def misbehave():
    if fault == "lock":
        threading.Event().wait()  # line: lock
    elif fault == "gil":
        ctypes.PyDLL(None).sleep(600)  # line: gil
    elif fault == "mismatch":
        dist.broadcast(torch.ones(3), 0, group=group)
    elif fault == "checkpoint":
        torch.save(NeverSaved(), "saved")
    elif fault == "compile":
        torch.compile(loss_of, backend=stuck_backend)(weight)
    else:
        raise ValueError("corrupt shard")


dist.barrier()
for number in range(20):
    if (rank, number, attempt) == (1, 12, "0"):
        misbehave()
    if (fault, number) == ("compile", 12):
        store.wait(["compiling"])  # or the timeout could pass before the compile has begun
    loss_of(weight).backward()
    dist.all_reduce(weight.grad, group=group)
    optimizer.step()
dist.destroy_process_group()
