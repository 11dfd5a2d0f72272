"""Frames that Dynamo skips for good without a word, and the calls that then run eagerly."""

import sys
from collections.abc import Callable
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from . import frames
from .circumstances import is_torchs
from .frames import FrameInfo
from .patches import Patches

DISPATCH_MODE, NO_TENSORS = "dispatch_mode", "no_tensors"


def watch(patches: Patches, module: Any, skipped: Callable[[FrameInfo, str], object]) -> None:
    """Report such a frame if it is the very function that was given to torch.compile."""

    def report(callback: Any, frame: Any, reason: str) -> None:
        # Torch wraps a built-in module in a function from this file.
        is_wrapper = frame.f_code.co_filename.endswith("external_utils.py")
        if (is_wrapper or not is_torchs(frame.f_code.co_filename)) and frames.is_outermost():
            info = frames.describe(frame.f_code, dict(frame.f_locals))
            skipped(info._replace(callback=callback, is_outermost=True), reason)

    def handled(callback: Any, result: Any, frame: Any) -> None:
        reason = result.skip_reason or ""
        if result.apply_to_code and ("dispatch mode" in reason or "no tensor" in reason):
            report(callback, frame, DISPATCH_MODE if "dispatch" in reason else NO_TENSORS)

    def visited(_: CodeType) -> None:
        from torch.utils._python_dispatch import is_in_torch_dispatch_mode

        caller: FrameType | None = sys._getframe(1)
        while caller is not None and caller.f_globals is not vars(module):
            caller = caller.f_back
        if caller is not None and is_in_torch_dispatch_mode(include_infra_modes=False):
            names = caller.f_locals
            if not names.get("is_skipfile"):
                report(names["self"], names["frame"], DISPATCH_MODE)

    if hasattr(module.CatchErrorsWrapper, "_handle_skip"):
        patches.observe(module.CatchErrorsWrapper, "_handle_skip", handled)
    else:  # before 2.13 torch gives no reason, so we ask what it asks
        patches.observe(module, "first_real_inst_idx", visited)


def watch_calls(patches: Patches, called: Callable[[Any], object]) -> None:
    """Report the callback of each call of a compiled function, which is all that a skipped one shows."""
    from torch._dynamo import eval_frame

    with patches.feature("calls of skipped functions"):
        patches.observe(eval_frame, "_callback_from_stance", called)


def call_has_tensors() -> bool:
    """Whether the compiled call that this thread is in was given any tensor."""
    import torch

    def holds_one(value: Any, depth: int) -> bool:
        # Only built-in containers are opened: flattening others would run the user's code.
        items = value.values() if type(value) is dict else value
        if type(value) in (tuple, list, dict):
            return depth > 0 and any(holds_one(item, depth - 1) for item in islice(items, 16))
        return issubclass(type(value), torch.Tensor)

    stack = frames.stack_to_wrapper()
    names = stack[-1].f_locals if stack else {}
    return holds_one((names.get("args"), names.get("kwargs")), 4)
