"""Device tensors as a step's number and as attributes, and a profiled compiled call."""

import json
import sys

import accelerator
import torch

import torch_otel

torch_otel.instrument()
loss = accelerator.start()
if sys.argv[1:]:
    model = torch.compile(torch.nn.Linear(4, 4).to(accelerator.DEVICE))
    model(loss).sum().backward()
    with torch_otel.step(), torch_otel.profile():
        model(loss).sum().backward()
else:
    number, before = loss[0].long(), accelerator.counts()
    if not accelerator.simulated:
        torch.cuda.set_sync_debug_mode("error")
    with torch_otel.step(number), torch_otel.span("work", {"loss": loss, "all": [loss]}):
        pass
    print(json.dumps(not before or before["syncs"] == accelerator.counts()["syncs"]))
assert torch_otel.flush(60)
