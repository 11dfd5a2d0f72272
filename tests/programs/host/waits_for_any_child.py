"""Waits until it has no child left, while the tap is being built, and prints those that it met."""

import os

import torch  # noqa: F401 - this starts the build

import torch_otel

torch_otel.instrument()
with torch_otel.span("work"):
    if not (own := os.fork()):
        os._exit(0)
met = []
try:
    while True:
        met.append(os.wait()[0])
except ChildProcessError:
    print(met == [own])
