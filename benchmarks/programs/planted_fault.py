"""One rank of a job with one fault: `planted_fault.py ddp|fsdp KIND RANK STEP SIZE`."""

import gc
import os
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import torch_otel

wrapper, kind = sys.argv[1:3]
culprit, at, size = int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
STEPS, WORK = 45, 0.04
torch_otel.instrument()
torch.set_num_threads(1)
dist.init_process_group("gloo")
is_culprit = dist.get_rank() == culprit


def is_due(fault, number):
    return is_culprit and kind == fault and number == at


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, number):
        time.sleep(size * is_due("input", number))
        return torch.ones(13 if is_due("compile", number) else 16, 32)


def repeat(work):
    until = time.monotonic() + size
    while time.monotonic() < until:
        work()


def save():
    with tempfile.TemporaryFile() as file:
        torch.save(state, file)


def hold_the_gil():
    thread = threading.Thread(target=repeat, args=(int,))
    thread.start()
    while thread.is_alive():
        torch.ones(1)


def backend(graph, inputs):
    time.sleep(size * is_due("compile", number))
    return graph


model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32))
if wrapper == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
else:
    for part in (model[0], model[2], model):
        fully_shard(part)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
loss_of = torch.compile(lambda y: y.square().mean(), backend=backend)
metric, state = torch.compile(lambda y: y.abs().mean(), backend="eager"), torch.ones(1 << 22)
metric(state[:4])
gc.collect()
faults = {
    "gc": lambda: repeat(gc.collect),
    "checkpoint": lambda: repeat(save),
    "extra_calls": lambda: repeat(lambda: metric(state[:4])),
    "cpu_contention": hold_the_gil,
    "unknown": lambda: time.sleep(size),
    "hang": threading.Event().wait,
    "crash": lambda: 1 / 0,
    "killed": lambda: os.kill(os.getpid(), 9),
}
for number, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=None)):
    if is_due(kind, number) and kind in faults:
        faults[kind]()
    time.sleep(WORK * (1 + size / 4 * (is_culprit and kind == "straggler")))  # line: work
    loss_of(model(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
