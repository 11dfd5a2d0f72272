"""Every way in which a tensor differs from what its guard expects; torch names only the first."""

import re
from typing import Any, NamedTuple

_CHECK = re.compile(
    r"check_tensor\(.*?, (?P<type>[\w.<>]+), DispatchKeySet\((?P<keys>.*?)\), torch\.(?P<dtype>\w+), "
    r"device=(?P<index>\w+), requires_grad=(?P<grad>\w+), "
    r"size=\[(?P<size>.*?)\], stride=\[(?P<stride>.*?)\]"
)
DEVICES = frozenset("CPU CUDA HIP XPU MPS XLA HPU MTIA Meta PrivateUse1".split())  # noqa: SIM905
_MARKS = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")


class Difference(NamedTuple):
    what: str  # type, device, dtype, requires_grad, ndim, size, stride, inference or keys
    old: str
    new: str
    dimension: int = 0


def differences(guard: str, tensor: Any) -> list[Difference]:
    """Empty if the guard is not about a tensor's metadata. Nothing here waits for a device."""
    import torch

    expected = _CHECK.match(guard)
    if not expected:
        return []
    if not isinstance(tensor, torch.Tensor):
        return [Difference("type", expected["type"], type(tensor).__name__)]
    if (kind := type(tensor).__qualname__) != expected["type"]:
        return [Difference("type", expected["type"], kind)]
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    new = set(re.findall(r"\w+", str(keys - torch._C._dispatch_tls_local_exclude_set()))[1:])
    old = set(re.findall(r"\w+", expected["keys"]))
    index = "" if expected["index"] == "None" else f":{expected['index']}"
    device = "".join(old & DEVICES).lower() + index if old & DEVICES else str(tensor.device)
    found = [
        Difference("device", device, str(tensor.device)),
        Difference("dtype", expected["dtype"], str(tensor.dtype).removeprefix("torch.")),
        Difference("requires_grad", expected["grad"], str(tensor.requires_grad)),
    ]
    if old & DEVICES == new & DEVICES and old != new:
        if "ADInplaceOrView" in old ^ new:
            was = "ADInplaceOrView" not in old
            found.append(Difference("inference", str(was), str(not was)))
        else:
            found.append(
                Difference("keys", "/".join(sorted(old - new)), "/".join(sorted(new - old)))
            )
    if tensor.layout is torch.strided and not tensor.is_nested:
        found += _layout(expected["size"], expected["stride"], tensor)
    return [difference for difference in found if difference.old != difference.new]


def expected_dtype(guard: str) -> str:
    found = _CHECK.match(guard)
    return found["dtype"] if found else ""


def _layout(sizes: str, strides: str, tensor: Any) -> list[Difference]:
    """A stride is named only if the sizes are as expected, since it follows from them."""
    if (rank := len(sizes.split())) != tensor.ndim:
        return [Difference("ndim", str(rank), str(tensor.ndim))]
    for what, expected, actual in (
        ("size", sizes, tensor.shape),
        ("stride", strides, tensor.stride()),
    ):
        pairs = enumerate(zip(expected.replace(",", " ").split(), map(str, actual), strict=False))
        found = [
            Difference(what, old, new, at) for at, (old, new) in pairs if old not in (new, "None")
        ]
        if found:
            return found if what == "size" else found[:1]
    return []


def traits(value: Any, dimension: int) -> set[str]:
    """What decides which fixes can work for a tensor."""
    import torch

    if not isinstance(value, torch.Tensor):
        return set()
    facts = {
        "tensor": True,
        "parameter": isinstance(value, torch.nn.Parameter),
        "marked": any(dimension in (vars(value).get(mark) or ()) for mark in _MARKS),
        "static address": vars(value).get("_dynamo_static_input_type") == "guarded",
        "floating": value.is_floating_point(),
    }
    return {name for name, holds in facts.items() if holds}


def settings_in_force(source: str) -> set[str]:
    """The remedies for changing sizes that the user has applied already."""
    import torch

    facts = {
        "listed": source in torch.compiler.config.dynamic_sources,
        "free parameters": not torch._dynamo.config.force_parameter_static_shapes,
        "duck sizing": torch.fx.experimental._config.use_duck_shape,
        "no grad": not torch.is_grad_enabled(),
    }
    return {name for name, holds in facts.items() if holds}
