"""Trains one layer under DDP, with the model made by the expression that is given."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

import torch_otel

torch_otel.instrument()
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
torch.compiler.set_stance(force_backend="aot_eager")
names = {"torch": torch, "DistributedDataParallel": DistributedDataParallel}
model = eval(sys.argv[1], {**names, "model": torch.nn.Linear(4, 1)})
for rows in (8, 8, 3):
    if rows == 3:
        torch_otel.mark_warm()  # a recompile after warm-up is reported however short it is
    with torch_otel.step():
        model(torch.ones(rows, 4)).sum().backward()
