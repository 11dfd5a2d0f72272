"""Closes the standard streams that it is given, instruments itself and is killed in a step."""

import os
import signal
import sys

from own_courier import own_courier

import torch_otel

closed = list(map(int, sys.argv[1:]))
for number in closed:
    os.close(number)
torch_otel.instrument()
with torch_otel.step():
    pass
assert torch_otel.flush(60)
assert not any(os.path.exists(f"/proc/self/fd/{number}") for number in closed)
courier = own_courier()
assert 2 not in closed or os.readlink(f"/proc/{courier.pid}/fd/2") == os.devnull
with torch_otel.step():
    os.kill(os.getpid(), signal.SIGKILL)
