"""Two ranks with three troubles, the report that finds them, and a fix that `tune` proves.

It needs no backend, and runs on the CPU. With the argument `cuda`, both ranks share the first GPU.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import torch_otel
from torch_otel.cli import main as torch_otel_command

RANKS, STEPS = 2, 60


class Batches(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, number: int) -> torch.Tensor:
        place = distributed.get_rank(), number
        if place == (0, 40):
            time.sleep(2)  # storage that stalls
        return torch.randn(13 if place == (0, 20) else 16, 512, 32)  # a short batch


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = torch.nn.Linear(32, 256)
        self.output = torch.nn.Linear(256, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(x).relu())


def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., object]:
    time.sleep(0.3)  # in place of building a GPU's kernels
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def train(rank: int, meeting_place: str, device: str) -> None:
    torch_otel.instrument(service_name="demo", output_dir="torch-otel-runs")
    torch.set_num_threads(1)
    store = distributed.FileStore(meeting_place, RANKS)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    model = DistributedDataParallel(torch.compile(Net().to(device), backend=backend))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Batches(), batch_size=None):
        loss = model(batch.to(device)).square().mean()
        if rank == 1:
            json.dumps(batch[:3].tolist())  # logging that someone forgot
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()


def run_job(device: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f"{folder}/store", device), RANKS)


if __name__ == "__main__":
    device = "cuda" if "cuda" in sys.argv else "cpu"
    if "job" in sys.argv:  # as `tune` starts it, below
        sys.exit(run_job(device))
    print("Training on two ranks; the first run also builds a C++ extension.", file=sys.stderr)
    run_job(device)
    print("\n$ torch-otel report", flush=True)
    torch_otel_command(["report", "torch-otel-runs"])
    print("\n$ torch-otel tune --steps 30 demo.py job", flush=True)
    sys.exit(torch_otel_command(["tune", "--steps", "30", __file__, "job", device]))
