"""Closes every descriptor, puts files of its own on all their numbers, and ends as it is told."""

import gc
import os
import signal
import sys
import time

from own_courier import own_courier

import torch_otel

ending = sys.argv[1]
torch_otel.instrument()
courier = own_courier()
numbers = [int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2]
with torch_otel.step():
    with torch_otel.span("before"):
        pass
    if ending == "no_courier":
        courier.kill()
    with open("mine", "wb") as mine:
        kept = os.dup2(mine.fileno(), max(numbers) + 50)
    for number in numbers:
        os.dup2(kept, number)
    time.sleep(1.5)  # long enough for the courier to conclude, wrongly, that the job has died
    with torch_otel.span("after"):
        pass
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "exec":
        os.execv("/bin/cat", ["cat"])

if ending == "restart":
    assert torch_otel.flush(60)
    courier.kill()
    assert torch_otel.flush(60)
if ending == "fork" and (child := os.fork()):
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
if ending in ("uninstrument", "no_courier"):
    torch_otel.uninstrument()
    gc.collect()
assert all(os.path.sameopenfile(number, kept) for number in numbers)
