"""As `gunicorn --preload` does. Each process prints the steps that its meter provider has."""

import os

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import torch_otel

reader = InMemoryMetricReader()
torch_otel.instrument(meter_provider=MeterProvider([reader]))


def take_steps(count):
    for _ in range(count):
        with torch_otel.step(tokens=1):
            pass
    torch_otel.flush(120)


take_steps(3)
if os.fork():
    os.wait()
else:
    take_steps(2)
metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
tokens = next(metric for metric in metrics if metric.name == "torch.step.tokens")
print(sum(point.value for point in tokens.data.data_points), flush=True)
