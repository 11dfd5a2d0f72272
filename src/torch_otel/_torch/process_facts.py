"""What torch knows about this process."""

import sys

from torch_otel_exporters import job_signals

from .importing import loaded


def version() -> str | None:
    return getattr(sys.modules.get("torch.version"), "__version__", None)


def rank_and_world_size() -> tuple[int, int] | None:
    distributed = loaded("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    try:
        return distributed.get_rank(), distributed.get_world_size()
    except (RuntimeError, ValueError):  # destroyed by another thread just now
        job_signals.reraise_if_from_handler()
        return None


def is_data_worker() -> bool:
    data = loaded("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
