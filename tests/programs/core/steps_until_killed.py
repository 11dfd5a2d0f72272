"""Takes short steps, prints how many, and then waits between two steps to be ended."""

import os
import sys
import time

import torch_otel

torch_otel.instrument()
for _ in range(500):
    with torch_otel.step():
        time.sleep(0.001)
print(500, flush=True)
if (ending := input()) == "os._exit":
    os._exit(0)
elif ending == "exec":
    os.execv(sys.executable, [sys.executable, "-c", ""])
