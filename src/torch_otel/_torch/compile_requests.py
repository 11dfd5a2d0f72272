"""Each call of torch.compile that the program or a library makes, as against torch's own."""

import itertools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .circumstances import is_torchs
from .patches import Patches

_PASS_THE_REQUEST_ON = (
    "torch/__init__.py",
    "_dynamo/eval_frame.py",
    "nn/modules/module.py",
    "_torch/patches.py",
    "_torch/trial_hooks.py",
    "torch_otel/safety.py",
    __file__,
)


class Request(NamedTuple):
    name: str
    code: CodeType | None  # of the function, or of the module's `forward`
    is_a_module: bool
    is_built_in: bool  # `compile()` was called on one of torch's own modules
    callback: Any  # every frame that is compiled for this request is handed to it
    file: str
    line: int


def requesting_frame(context: Any) -> FrameType | None:
    """None for `disable` and for torch's own requests, such as those of higher-order operators."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.endswith(_PASS_THE_REQUEST_ON):
        frame = frame.f_back
    is_asked = type(context).__name__ == "OptimizeContext" and not context.export
    return frame if is_asked and frame and not is_torchs(frame.f_code.co_filename) else None


def watch(patches: Patches, asked: Callable[[Request], object]) -> None:
    import torch
    from torch._dynamo import config, eval_frame

    def called(result: Any, _: None, context: Any, target: Any) -> None:
        frame, owner = requesting_frame(context), getattr(target, "__self__", None)
        is_in_place = isinstance(owner, torch.nn.Module) and target.__name__ == "_call_impl"
        module: Any = owner if is_in_place else target
        is_a_module = isinstance(module, torch.nn.Module)
        function = module.forward if is_a_module else target
        # Torch also calls this for the function that it has wrapped a module in.
        is_inner = any(
            f.f_code.co_name == "_initialize"
            for f, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 5)
        )
        if frame and not is_inner and not getattr(config, "caching_precompile", False):
            code = getattr(function, "__code__", None)
            name = (
                type(module).__name__
                if is_a_module
                else getattr(target, "__qualname__", "a callable")
            )
            is_built_in = bool(is_in_place and code and is_torchs(code.co_filename))
            asked(
                Request(
                    name,
                    code,
                    is_a_module,
                    is_built_in,
                    context.callback,
                    frame.f_code.co_filename,
                    frame.f_lineno,
                )
            )

    patches.observe(eval_frame._TorchDynamoContext, "__call__", after=called)


def is_turned_off() -> bool:
    """Whether the program has told torch not to compile, on this thread."""
    from torch._dynamo import config, eval_frame

    return bool(config.disable or eval_frame._stance.stance != "default")


def watch_stance(patches: Patches, changed: Callable[[], object]) -> None:
    from torch._dynamo import decorators

    patches.observe(decorators.set_stance, "__init__", lambda *_, **__: changed())


def has_entries(code: CodeType) -> bool:
    from torch._dynamo import eval_frame

    return bool(eval_frame._debug_get_cache_entry_list(code))
