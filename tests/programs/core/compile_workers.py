"""Starts Inductor's pool of workers, and prints how many couriers run."""

import os

import couriers
import torch
from torch._inductor.async_compile import AsyncCompile

import torch_otel

torch_otel.instrument()
torch._inductor.config.compile_threads = 2
assert AsyncCompile.process_pool().submit(os.getpid).result(300) != os.getpid()
print(couriers.count())
