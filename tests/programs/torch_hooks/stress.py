"""Exercises the tap with threads, collectives, a device, profilers and repeated instrument().

The arguments are the sanitizer's library, and `forks` to fork as well.
"""

import contextvars
import os
import sys
import threading
import time
from pathlib import Path

import torch

import torch_otel
from torch_otel.core import active

sys.path.insert(0, str(Path(__file__).parents[1] / "device"))
import accelerator


class Block(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.relu()


x, stop = torch.ones(2, 4), threading.Event()
model = torch.compile(torch.nn.Sequential(Block(4, 4)), backend="eager")
limited = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
torch_otel.instrument(tap_wait=900)
model(x)
for size in range(2, 12):
    limited(torch.ones(size))
assert (
    active.session.services.recorders.recorder.__name__ == "torch_otel_tap"
    and sys.argv[1] in Path("/proc/self/maps").read_text()
)

often, never = (torch.optim.SGD(model.parameters()) for _ in range(2))
for _ in range(3):  # automatic steps, the first of which is split
    model(x).sum().backward()
    often.step()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
for _ in range(300):  # and many that are plain
    with torch_otel.span("load", {"rows": 2}):
        model(x).sum().backward()
    often.step()


def work():
    while not stop.is_set():
        with torch_otel.step(), torch.profiler.record_function("range \u00e9" * 40):
            model(x).sum().backward()
            contextvars.copy_context().run(limited, torch.ones(20))
            torch.distributed.all_reduce(torch.ones(2))
        for _ in range(20):
            with torch_otel.step(), torch_otel.span("outer", {"rows": 2}), torch_otel.span("inner"):
                held = contextvars.copy_context()
        held.run(torch_otel.span("later")(model), x)
        next(iter(torch.utils.data.DataLoader([1])))


threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads:
    thread.start()
time.sleep(5)
accelerator.start()
for round in range(20):
    with torch.profiler.profile():
        torch_otel.uninstrument()
        model(x)
        torch_otel.instrument(exit_timeout=0.1, device_time=round % 2 == 1)
        model(x)
    with torch_otel.profile():
        model(x)
    time.sleep(0.3)
    if round % 4 == 0 and "forks" in sys.argv:
        if not (pid := os.fork()):
            with torch_otel.step(), torch.profiler.record_function("child"):
                pass
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
stop.set()
for thread in threads:
    thread.join(120)
    assert not thread.is_alive()
