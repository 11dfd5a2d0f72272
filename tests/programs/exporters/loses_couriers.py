"""Kills its courier once that has committed the measurements, and before it has sent any."""

import os
import time

from own_courier import own_courier

from torch_otel_exporters import journal
from torch_otel_exporters.children import is_alive
from torch_otel_exporters.client import CourierClient
from torch_otel_exporters.env import Environment
from torch_otel_exporters.records import Instrument, SpanRecord
from torch_otel_exporters.settings import CourierConfig, resolve_endpoints

COUNTER = Instrument("work", "counter", "1", "")
endpoints = resolve_endpoints(None, None, Environment())
client = CourierClient(
    CourierConfig(endpoints, os.path.abspath("runs/r"), os.path.abspath("spool")), {}
)


def kill_courier():
    end, deadline = client.journal.end(), time.monotonic() + 60
    while client.journal.header[journal.COMMITTED] < end:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    courier = own_courier()
    courier.kill()
    while is_alive(courier.pid):
        time.sleep(0.02)


if not os.fork():
    client.add_points({(COUNTER, ()): 10})
    os._exit(0)
os.wait()
client.open_span(SpanRecord(1, 1, 0, "never ended", time.time_ns(), 0, {}))
client.count_dropped("traces", 7)
for round_number in range(3):
    client.add_points({(COUNTER, ()): 1000})
    if round_number == 1:
        client.flush(60)
    kill_courier()
    client._next_check = 0
    client.supervise()
client.close(60)
