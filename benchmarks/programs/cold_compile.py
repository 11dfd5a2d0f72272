"""Prints pairs of CPU seconds for one cold Inductor compile: without, and with, a tool.

Two compiles in a row differ by 5%. These two run at once on one core, so the machine's drift is
the same for both. The arguments are the number of pairs, and an endpoint, a folder or nothing.
"""

import gc
import json
import multiprocessing
import os
import resource
import sys

import torch

import torch_otel


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(part.ru_utime + part.ru_stime for part in used)


def compile_once(core, tool, together, results):
    if tool.startswith("http"):
        torch_otel.instrument(endpoint=tool)
        torch_otel.flush(60)
    elif tool:
        os.environ["TORCH_TRACE"] = tool
        torch._logging._internal.LOG_TRACE_HANDLER = None
        torch._logging._init_logs()
    os.sched_setaffinity(0, {core})
    model = torch.compile(torch.nn.TransformerEncoderLayer(64, 4, 128))
    # A full collection takes 4% of this compile, so both sides must be equally far from the next.
    gc.collect()
    together.wait()
    start = cpu_seconds()
    model(torch.ones(4, 8, 64))
    results.send(cpu_seconds() - start)
    assert torch_otel.flush(60) and (not os.path.isdir(tool) or os.listdir(tool))


torch.set_num_threads(1)
torch._inductor.config.compile_threads = 1
torch.compile(lambda x: x + 1)(torch.ones(2))  # the one-time checks of the C++ toolchain
torch._inductor.config.force_disable_caches = True
forking, cores, pairs = multiprocessing.get_context("fork"), os.cpu_count(), []
while len(pairs) < int(sys.argv[1]):
    running = []
    for core in range(min(cores, 2)):
        together, pipes = forking.Barrier(2), [forking.Pipe() for _ in range(2)]
        for tool, (_, far) in zip(("", sys.argv[2]), pipes, strict=True):
            forking.Process(target=compile_once, args=(core, tool, together, far)).start()
            far.close()
        running.append(pipes)
    pairs += [[near.recv() for near, _ in pipes] for pipes in running]
    for child in multiprocessing.active_children():
        child.join()
        assert child.exitcode == 0
print(json.dumps(pairs))
