"""Kills its courier while one task runs and another waits. Given a name, it is such a task."""

import os
import sys
import time

from own_courier import own_courier

from torch_otel_exporters.client import CourierClient
from torch_otel_exporters.journal import COMMITTED, Kind, encode_frame
from torch_otel_exporters.records import SpanRecord
from torch_otel_exporters.settings import CourierConfig


def wait_for_file(name):
    deadline = time.monotonic() + 60
    while not os.path.exists(name):
        assert time.monotonic() < deadline
        time.sleep(0.02)


if sys.argv[1:]:
    os.makedirs("started", exist_ok=True)
    wait_for_file("killed")
    span = SpanRecord(1, os.getpid(), 0, sys.argv[1], 1, 2, {})
    sys.stdout.buffer.write(encode_frame(Kind.SPANS, [span.pack()], 0))
    sys.exit()

client = CourierClient(CourierConfig({}, os.path.abspath("runs/r")), {})
for name in ("running", "queued"):
    client.run_task([sys.executable, __file__, name])
wait_for_file("started")
end, deadline = client.journal.end(), time.monotonic() + 60
while client.journal.header[COMMITTED] < end:
    assert time.monotonic() < deadline
    time.sleep(0.02)
own_courier().kill()
client.flush(1)
os.mkdir("killed")
assert client.flush(60)
client.close(60)
