"""A small real compile and a real collective, for `torch-otel doctor`."""

import importlib
import os
from typing import Any

from . import flight_recorder, process_group


def load_torch() -> None:
    """Everything that we hook, including what torch loads only for Inductor."""
    for module in ("torch._dynamo", "torch._inductor.output_code", "torch._inductor.async_compile"):
        importlib.import_module(module)


def compile_and_call() -> None:
    import torch

    def doubled(x: Any) -> Any:
        return x * 2

    compiled = torch.compile(doubled, backend="eager")
    for _ in range(2):
        compiled(torch.ones(2))


def default_gpu_backend() -> str | None:
    """What `init_process_group("nccl")` gives: `nccl2` from torch 2.15, unless that is turned off."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_nccl_available()):
        return None
    c10d = dist.distributed_c10d
    if not hasattr(c10d, "_FR_SELF_RECORDING_BACKENDS"):
        return "nccl"
    dist.Backend._ensure_backend_registered("nccl")  # Torch chooses as it registers the backend.
    return "nccl" if "nccl" in c10d._FR_SELF_RECORDING_BACKENDS else "nccl2"


def try_collective(device_type: str | None) -> tuple[set[str], list[str]]:
    """Run one in a group of one rank. Returns the backends' names, and the recorders that saw it."""
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return set(), []
    backend = dist.get_default_backend_for_device(device_type or "cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(1, device=device_type))
        return process_group.backend_names(), flight_recorder.names_in_use()
    finally:
        dist.destroy_process_group()
