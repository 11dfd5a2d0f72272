"""Steps of planted device time, with a sync in every tenth. Prints what the device counted.

It also writes to host.json what the host's own clock says of each step, in seconds:
`ahead` is the least work of earlier steps that the device still had when the host left the step,
`late` the most that the host added to the planted time, and `left` the Unix times around its end.
"""

import gc
import json
import sys
import time
from pathlib import Path

import accelerator
import torch

import torch_otel

torch_otel.instrument(span_budget=1)
loss, fault = accelerator.start(), sys.argv[1]
before = accelerator.counts()
gc.disable()  # a full collection would be a slow step
host, busy_until = [], 0.0  # the earliest that the device can be done
for number in range(60):
    asleep = 0.4 if fault == "sleep" and number == 40 else 0
    milliseconds = 420 if fault == "device" and number == 45 else 20
    earlier_work, entered = busy_until, time.monotonic()
    busy_until = max(busy_until, entered + asleep) + milliseconds / 1000
    with torch_otel.step(number):
        if asleep:
            time.sleep(asleep)
        accelerator.work(milliseconds)
        late = max(0, time.monotonic() - asleep - max(earlier_work, entered))
        if fault == "broken" and number == 30:
            accelerator.simulated.break_events()
        if fault.startswith("clock=") and number == 30:
            accelerator.simulated.falsify_clock(float(fault.removeprefix("clock=")))
        if fault == "unseen capture" and number in (30, 35):
            accelerator.simulated.capture_unseen(number == 30)
        if number % 10 == 9:
            loss[0].item()
        leaving = time.time()
    left, now = time.time(), time.monotonic()
    late += max(0, now - busy_until)
    host.append({"ahead": earlier_work - now, "late": late, "left": [leaving, left]})
Path("host.json").write_text(json.dumps(host))
assert torch_otel.flush(60)
torch_otel.uninstrument()
print(json.dumps([before, accelerator.counts(), torch.accelerator.current_device_index()]))
