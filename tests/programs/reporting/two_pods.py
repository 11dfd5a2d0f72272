"""One of two ranks. Rank 1 straggles and at last hangs; rank 0 recompiles, and waits for input."""

import os
import sys
import time

import torch
import torch.distributed as dist

import torch_otel

torch_otel.instrument()
rank, steps = int(os.environ["RANK"]), 60
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return steps

    def __getitem__(self, number):
        if (rank, number) == (0, 45):
            time.sleep(2)  # line: fetch
        return torch.ones(13 if (rank, number) == (0, 25) else 16, 8)


def backend(graph, inputs):
    time.sleep(0.5)
    return graph


net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(torch.compile(net, backend=backend))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for number, batch in enumerate(torch.utils.data.DataLoader(Batches(), batch_size=None)):
    time.sleep(0.1 if rank else 0.02)  # line: work
    if (rank, number) == (1, steps - 1):
        sys.stdin.readline()  # line: hang
    model(batch).sum().backward()
    optimizer.step()
