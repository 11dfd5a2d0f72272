"""Keeps Dynamo and the other tracers out of our code, whether torch is imported before us or after."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from .. import safety
from .importing import when_imported

F = TypeVar("F", bound=Callable[..., Any])

_waiting: dict[CodeType, bool] = {}
_torch: Any = None
_fx: Any = None


def is_dynamo_compiling() -> bool:
    """Replaced by torch's own once torch is imported.

    Not `is_compiling()`: on 2.13 and 2.14 that is true in every thread during a compile.
    """
    return False


def is_tracing() -> bool:
    """True on a thread whose Python one of torch's tracers runs, to see what operators it calls.

    Export, make_fx and `allow_in_graph` do that under a fake or a proxy mode. FX and TorchScript
    have flags of their own.
    """
    if _torch is None:
        return False
    native = _torch._C
    if native._len_torch_dispatch_stack():
        keys = native._TorchDispatchModeKey
        if any(native._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)):
            return True
    names = _fx.__dict__ if _fx else {}  # a failed `hasattr` on a module costs each step 0.6 us
    if "_get_is_fx_tracing" in names:  # from 2.15 each thread has a flag of its own
        return bool(native._is_tracing() or _fx._get_is_fx_tracing())
    is_set = names.get("_is_fx_tracing_flag")
    return bool(native._is_tracing() or (is_set and _is_inside_fx_tracer()))


def _is_inside_fx_tracer() -> bool:
    """FX's flag is true in every thread while any of them traces (2.8 to 2.14)."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "trace" and frame.f_globals is vars(_fx)):
        frame = frame.f_back
    return frame is not None


def treat_as_nullcontext(kind: type) -> None:
    """Have Dynamo take an instance of this class for a context manager that does nothing.

    It enters no other that was made outside the compiled code (2.8 to 2.16).
    """

    def register() -> None:
        from torch._dynamo.guards import GuardBuilder
        from torch._dynamo.variables.builder import VariableBuilder
        from torch._dynamo.variables.ctx_manager import NullContextVariable

        def wrap(builder: Any, _: object) -> Any:
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            return NullContextVariable(source=builder.source)

        for traces_numpy in (False, True):
            VariableBuilder._type_dispatch_impl(traces_numpy)[kind] = wrap

    when_imported("torch._dynamo", register)


def mark(function: F) -> F:
    """Dynamo never takes this function, or one that it calls, as a frame to compile."""
    _skip(function.__code__, callees=True)
    return function


def mark_frame_only(function: F) -> F:
    """For wrappers of the user's code, which share one code object and so one recompile limit."""
    _skip(function.__code__, callees=False)
    return function


def _skip(code: CodeType, callees: bool) -> None:
    if _torch is None:
        _waiting[code] = callees
        return
    frames = _torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(code, strategy)


def _bind() -> None:
    global _torch, _fx, is_dynamo_compiling
    import torch

    is_dynamo_compiling = torch.compiler.is_dynamo_compiling
    if not hasattr(torch._C._dynamo.eval_frame, "_FrameExecStrategy"):
        safety.say_once(f"torch {torch.__version__} is not supported; 2.8 or later is needed")
        return
    _fx, _torch = torch.fx._symbolic_trace, torch
    while _waiting:
        _skip(*_waiting.popitem())


mark(safety.shielded(lambda: None))  # every shield shares this code
when_imported("torch", _bind)
