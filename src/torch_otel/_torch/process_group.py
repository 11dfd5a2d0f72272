"""The default process group: when one is made, and a value that its ranks agree on."""

import time
from collections.abc import Callable
from typing import Any

from torch_otel_exporters import job_signals

from .importing import loaded
from .patches import Patches

_PATIENCE = 1.0


def _c10d() -> Any:
    return loaded("torch.distributed.distributed_c10d")


def default() -> object | None:
    c10d = _c10d()
    return c10d.GroupMember.WORLD if c10d else None


def backend_names() -> set[str]:
    """What the groups' backends call themselves, which for `nccl` may be `nccl2`."""
    names = set()
    for group in list(c10d._world.pg_map) if (c10d := _c10d()) else ():
        with job_signals.suppress(RuntimeError):  # a group in Python has no backends
            names |= {str(group._get_backend(device).name()) for device in group._device_types}
    return names


def watch(patches: Patches, changed: Callable[[], object]) -> None:
    """`changed` runs inside `init_process_group`, where the store has just been seen to work.

    It runs inside `destroy_process_group` too.
    """
    if c10d := _c10d():
        with patches.feature("run ids from the process group"):
            patches.observe(c10d, "_update_default_pg", after=lambda *_: changed())


def agree(key: str, proposal: str, gives_way: bool) -> str | None:
    """The first proposal of any rank. One that `gives_way` lets the others go first, for a moment."""
    # A group can have no store, or one without these methods, as the "fake" backend does.
    with job_signals.suppress(RuntimeError, ValueError, KeyError):
        store, give_up_at = _c10d()._get_default_store(), time.monotonic() + _PATIENCE
        while gives_way and not store.check([key]) and time.monotonic() < give_up_at:
            time.sleep(0.02)
        return str(store.compare_set(key, "", proposal).decode())
    return None
