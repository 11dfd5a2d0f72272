"""Prints whether torch's tables still know `wait_tensor` once it is marked, and keep an unused one."""

import accelerator
import torch
from torch._inductor.lowering import lowerings
from torch.fx.node import _side_effectful_functions

import torch_otel

wait = torch.ops._c10d_functional.wait_tensor
tables = {wait: 1, wait.default: 1}, lowerings, _side_effectful_functions
before = [operator in table for operator in (wait, wait.default) for table in tables]
torch_otel.instrument()
accelerator.start()
with torch_otel.step():
    graph = torch.fx.Graph()
    graph.call_function(wait.default, (x := graph.placeholder("x"),))
    graph.output(x)
    graph.eliminate_dead_code()
    after = [operator in table for operator in (wait, wait.default) for table in tables]
    compiled = torch.compile(lambda x: wait(x + 1), backend="aot_eager", fullgraph=True)
    print(before == after, len(graph.nodes), compiled(torch.ones(1)).item())
