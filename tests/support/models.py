"""Small functions and models to compile, and what differs between versions of torch."""

import pytest
import torch

# Since 2.13 a frame with no cache entries makes no lookup.
FIRST_COMPILE_LOOKS_UP = torch.__version__ < (2, 13)
# Torch 2.16 guards the methods that it inlines, and marks pre-graph bytecode only under a profiler.
GUARDS_METHODS = torch.__version__ >= (2, 16)
GUARDS_OVERRIDES = MARKS_ONLY_FOR_PROFILERS = torch.__version__ >= (2, 15)

both_recorders = pytest.mark.parametrize("native", [True, False], ids=["native", "fallback"])


def compiled(function=None, **options):
    return torch.compile(function, **{"backend": "eager", **options})


def double(x):
    return x * 2


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.activate(self.linear(x))

    def activate(self, x):
        return x.relu()


class Net(torch.nn.Module):
    def __init__(self, blocks=2):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x
