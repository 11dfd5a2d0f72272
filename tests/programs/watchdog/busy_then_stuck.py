"""After its last optimizer step it is busy until the file `stop` exists, and then it spins."""

import os
import sys

import torch

import torch_otel

torch_otel.instrument()
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    optimizer.step()


def count_words(text):
    return sum(len(word) for word in text.split())


print("busy", flush=True)
while not os.access("stop", os.F_OK):
    for _ in range(100):
        model(torch.ones(4, 8)) if sys.argv[1] == "operators" else count_words("a few words " * 5)
while True: pass  # fmt: skip  # noqa: E701
