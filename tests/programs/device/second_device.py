"""A job on device 1 that takes no steps, and is profiled from outside while it runs."""

import json
import os
import subprocess
import sys
import time

import accelerator
import torch

import torch_otel

torch_otel.instrument(device_time=True)
kept = torch.ones(4, device=f"{accelerator.DEVICE}:1")
torch_otel.flush(60)
command = [sys.executable, "-m", "torch_otel", "profile", str(os.getpid()), "--seconds", "2"]
asking = subprocess.Popen(command, stdout=subprocess.DEVNULL)
while asking.poll() is None or torch.autograd.profiler._is_profiler_enabled:
    torch.ones(2).sin()
    time.sleep(0.01)
with torch_otel.step():  # this thread's current device is still 0
    pass
assert asking.returncode == 0 and torch_otel.flush(60)
is_in_use = (
    accelerator.simulated.is_in_use if accelerator.simulated else torch._C._cuda_hasPrimaryContext
)
print(json.dumps([is_in_use(0), accelerator.counts(1)]))
