"""Two spawned gloo ranks that stop making progress in the way that the argument names."""

import datetime
import os
import sys
import threading

import torch
import torch.distributed as dist

import torch_otel


def serve(rank, waits_in, requests=3):
    for number in range(requests + 1):
        if rank == 0 and number == requests:
            threading.Event().wait()  # for a request
        waits_in(torch.ones(1))
        with torch_otel.step():
            pass


def train(rank, case):
    weight = torch.nn.Parameter(torch.ones(64, 64))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    group = dist.new_group(timeout=datetime.timedelta(seconds=20 if case == "timeout" else 600))
    for _ in range(5):
        dist.barrier()
        optimizer.step()
    if case == "same error":
        raise ValueError(f"bad config on rank {rank}")  # line: raised
    if case == "other errors":
        raise (KeyError, ValueError)[rank]("bad config")
    while rank == 0 and case == "evaluates":
        weight @ weight
    if rank == 0:
        threading.Event().wait()
    dist.barrier(group)


def main(rank, case):
    torch_otel.instrument()
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    if case in ("idle", "no request yet"):
        serve(rank, lambda request: dist.broadcast(request, 0), 3 if case == "idle" else 0)
    elif case == "stuck server":
        serve(rank, dist.all_reduce)
    train(rank, case)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = torch.multiprocessing.spawn(main, (sys.argv[1],), 2, join=False)
    if "error" in sys.argv[1]:  # neither is stopped before it has raised its own
        for process in ranks.processes:
            process.join()
    while not ranks.join():
        pass
