"""What a trial of `torch-otel tune` does to torch. No other job loads this."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import untraced
from .compile_requests import requesting_frame
from .importing import when_imported

_COMPARED_TENSORS = 4  # of one call
_Call = Callable[[Callable[..., Any], Any, Any], Any]


class Summary(NamedTuple):
    """Of a tensor. The sums stay on its device, so that the job does not wait for them."""

    shape: list[int]
    sums: Any  # of its values, and of their magnitudes
    requires_grad: bool


def install(call: _Call) -> None:
    when_imported("torch._dynamo", lambda: _surround_calls(call))
    when_imported("torch._inductor.codecache", _keep_headers_in_the_cache)


def _surround_calls(call: _Call) -> None:
    """Have each compiled function that is made from now on run as `call(function, args, kwargs)`."""
    from torch._dynamo import eval_frame

    original = eval_frame._TorchDynamoContext.__call__

    def make(context: Any, target: Any) -> Any:
        made = original(context, target)
        if not (inspect.isfunction(made) and requesting_frame(context)):
            return made

        # `wraps` also copies the attribute that tells Dynamo to trace the target in its place.
        @functools.wraps(made)
        @untraced.mark_frame_only
        def surrounded(*args: Any, **kwargs: Any) -> Any:
            return call(made, args, kwargs)

        vars(surrounded)["_torchdynamo_wrapper_id"] = id(surrounded)
        return surrounded

    eval_frame._TorchDynamoContext.__call__ = make


def summaries(result: Any) -> list[Summary]:
    """Of the first plain, dense tensors of real numbers that a compiled function returned."""
    import torch
    from torch.utils._pytree import tree_leaves

    dense = (
        t for t in tree_leaves(result) if type(t) is torch.Tensor and t.layout is torch.strided
    )
    tensors = [t for t in dense if not (t.dtype is torch.bool or t.is_complex() or t.is_meta)]
    tensors = [t for t in tensors if not torch._C._functorch.is_functorch_wrapped_tensor(t)]
    with torch.no_grad():
        return [
            Summary(
                list(t.shape),
                torch.stack([t.sum(dtype=torch.float32), t.abs().sum(dtype=torch.float32)]),
                t.requires_grad,
            )
            for t in tensors[:_COMPARED_TENSORS]
        ]


def seed() -> None:
    import torch

    torch.manual_seed(0)


def _keep_headers_in_the_cache() -> None:
    """Inductor keeps precompiled headers in its default folder, whichever one is chosen (2.8 to 2.16)."""
    module, folder = sys.modules["torch._inductor.codecache"], os.environ["TORCHINDUCTOR_CACHE_DIR"]
    headers = os.path.join(folder, "precompiled_headers")
    vars(module).update(_HEADER_DIR=headers, _HEADER_LOCK_DIR=os.path.join(headers, "locks"))
