"""Stops its courier, fills the queue with spans, and then compiles."""

import torch
from own_courier import own_courier

import torch_otel

torch_otel.instrument()
torch_otel.flush(60)
courier = own_courier()
function = torch.compile(lambda x: x + 1, backend="eager")
courier.suspend()
for size in (8000, 1):
    for _ in range(4000):
        with torch_otel.span("work", {"padding": "x" * size}):
            pass
function(torch.ones(2))
