"""The job's accelerator. Nothing here initialises one."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .importing import loaded
from .patches import Patches
from .recorder import Stretch, Tap

_GRAPH_CLASSES = (("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph"))


class Gpu(NamedTuple):
    model: str
    uuid: str
    capacity: int


def type_in_use() -> str | None:
    """`cuda`, `xpu` or another name, once the job has initialised that backend."""
    torch = loaded("torch")
    if torch is None:
        return None
    if torch.cuda.is_initialized():
        return "cuda"
    device = torch.accelerator.current_accelerator()
    backend = device and getattr(torch, device.type, None)
    return str(device.type) if getattr(backend, "is_initialized", bool)() else None


def device_count(device_type: str) -> int:
    return int(getattr(sys.modules["torch"], device_type).device_count())


def is_built_for(device_type: str) -> bool:
    device = sys.modules["torch"].accelerator.current_accelerator()
    return device is not None and device.type == device_type


def memory(device_type: str, index: int) -> tuple[int, int]:
    """Allocated and reserved bytes. Torch keeps the GIL while it waits for the allocator."""
    read = getattr(getattr(sys.modules["torch"], device_type), "memory_stats_as_nested_dict", None)
    stats = read and read(index)
    if not stats:
        return 0, 0
    return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]


def gpu(device_type: str, index: int) -> Gpu | None:
    if device_type != "cuda":
        return None
    properties = sys.modules["torch.cuda"].get_device_properties(index)
    return Gpu(properties.name, f"GPU-{properties.uuid}", properties.total_memory)


def selected(index: int | None) -> contextlib.AbstractContextManager[Any]:
    """Make a device the current one of this thread, where it begins as 0."""
    if index is None:
        return contextlib.nullcontext()
    chosen: Any = importlib.import_module("torch.accelerator").device_index(index)
    return chosen  # type: ignore[no-any-return]


def watch_captures(
    patches: Patches, begins: Callable[[int], object], ended: Callable[[int], object]
) -> None:
    """Tell of each graph capture in any thread, by the graph's `id()`."""

    def beginning(graph: Any, *_: Any, **kw: Any) -> tuple[int, int]:
        begins(id(graph))
        return id(graph), id(sys.exc_info()[1])

    def end_if_refused(state: tuple[int, int]) -> None:
        graph, earlier_error = state
        if id(sys.exc_info()[1]) != earlier_error:
            ended(graph)

    torch = sys.modules["torch"]
    with patches.feature("graph captures"):
        for module, name in _GRAPH_CLASSES:
            graph_class = getattr(getattr(torch, module, None), name, None)
            if hasattr(graph_class, "capture_begin"):
                patches.surround(graph_class, "capture_begin", beginning, end_if_refused)
                patches.surround(graph_class, "capture_end", id, ended)


def mark_backward_and_waits(patches: Patches, tap: Tap) -> None:
    """Neither has a range that can be heard without taxing every operator (2.8 to 2.16)."""
    torch = sys.modules["torch"]

    def mark(owner: Any, name: str, kind: Stretch) -> None:
        patches.replace(
            owner, name, tap.marked(getattr(owner, name), kind, isinstance(owner, type))
        )

    with patches.feature("phases on the device"):
        mark(torch.autograd, "_engine_run_backward", Stretch.BACKWARD)
    if torch.distributed.is_available():
        with patches.feature("waits for collectives"):
            mark(torch.distributed.Work, "wait", Stretch.WAIT)
            functional = torch.ops._c10d_functional.wait_tensor
            for operator in (functional, functional.default):  # compiled code calls the second
                marked = tap.marked(operator._op, Stretch.WAIT, False)
                patches.replace(operator, "_op", _standing_in_for(operator._op, marked))


def _standing_in_for(original: Any, function: Any) -> Any:
    """An operator's hash is that of its `_op` (2.8 to 2.16). With another, FX and Inductor would not
    find `wait_tensor` in their tables, and would remove the waits as dead code."""
    methods = {
        "__call__": function,
        "__hash__": original.__hash__,
        "__getattr__": functools.partial(getattr, original),
    }
    return type("Marked", (), {name: staticmethod(method) for name, method in methods.items()})()
