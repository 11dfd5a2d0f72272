"""A break hides a recompile. It would train for ever, and save a model when it is stopped."""

import itertools
import os
import pathlib
import sys
import time

import torch

import torch_otel

torch_otel.instrument(output_dir="own-runs")
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
if "fragile" in sys.argv and torch._dynamo.config.capture_scalar_outputs:
    raise RuntimeError("not with this setting")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        scale = 2 if "sensitive" in sys.argv and torch._dynamo.config.capture_scalar_outputs else 1
        return y.relu() * x.sum().item() * scale


if "unseeded" in sys.argv:
    torch.seed()
net = torch.compile(Net(), backend="eager")
optimizer = torch.optim.SGD(net.parameters(), 0.001)
try:
    for number in itertools.count():
        loss = net(torch.rand(2 + number % 3, 4)).mean()
        loss.backward()
        if "RANK" in os.environ:
            torch.distributed.all_reduce(torch.ones(1))
        optimizer.step()
        time.sleep(0.05)  # so that a busy machine does not make one trial's steps the slower ones
finally:
    pathlib.Path("model").touch()
