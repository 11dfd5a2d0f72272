"""Two ranks whose hosts run ten steps ahead. Rank 1 has the faults that are named."""

import gc
import os
import sys
import time

import accelerator
import torch

import torch_otel

torch_otel.instrument()
loss, faults = accelerator.start(), sys.argv[1:] if os.environ["RANK"] == "1" else []


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, number):
        time.sleep(0.9 if number == 44 and "input" in faults else 0)
        return torch.ones(3 if number == 63 and "recompile" in faults else 2)


def slow_backend(graph, _):
    time.sleep(0.9)
    return graph.forward


@torch.compile(backend=slow_backend, dynamic=False)
def forward(x):
    return x.sin()


def step(number, batch):
    forward(batch)
    is_slow = number == 25 and "device" in faults
    accelerator.work(530 if is_slow else 45 if "straggler" in faults else 30)
    torch.distributed.all_reduce(loss)
    if number % 10 == 9:
        loss[0].item()


forward(torch.ones(1, 2))
accelerator.join_group()
batches = iter(torch.utils.data.DataLoader(Batches()))
gc.disable()  # a full collection would be a slow step
for number in range(80):
    if "fetch between steps" in sys.argv:
        batch = next(batches)
        with torch_otel.step(number):
            step(number, batch)
    else:
        with torch_otel.step(number):
            step(number, next(batches))
torch.accelerator.synchronize()
assert torch_otel.flush(60)
torch.distributed.destroy_process_group()
