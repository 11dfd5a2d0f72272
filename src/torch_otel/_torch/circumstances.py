"""What was true when a frame was compiled, so that a later recompile can say what has changed."""

import inspect
import itertools
import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals

from ..user_code import OUR_FOLDER, is_users_file
from . import profiler

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class Circumstances(NamedTuple):
    """The state around one compile. It keeps none of the program's objects alive."""

    modes: dict[str, str]  # global state, by its name in torch's docs
    owners: dict[str, weakref.ref[Any]]  # the modules and `self`, by guard source
    cells: dict[str, int]  # the address of each closure cell, by its variable's name
    backend: str
    call_site: str | None
    is_users_call: bool  # the user's own code, and no library, called the compiled function
    profiler: str | None  # "with_stack" or "on", under a profiler of the user's


def observe(compile_locals: Mapping[str, Any]) -> Circumstances:
    """`compile_locals` are those of `convert_frame._compile`."""
    names, cells = compile_locals["code"].co_freevars, compile_locals.get("closure") or ()
    return Circumstances(
        modes(),
        _owners(compile_locals.get("locals") or {}),
        dict(zip(names, map(id, cells), strict=False)),
        _backend(compile_locals.get("compiler_fn")),
        call_site(),
        _is_users_call(),
        profiler.users_profiler(),
    )


def modes() -> dict[str, str]:
    """A name that starts with `torch.set_` or `torch.use_` is that of the function that sets it."""
    import torch

    grad_mode = "torch.enable_grad" if torch.is_grad_enabled() else "torch.no_grad"
    device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
    found = {
        "grad_mode": "torch.inference_mode" if torch.is_inference_mode_enabled() else grad_mode,
        "torch.set_default_dtype": str(torch.get_default_dtype()),
        "torch.set_default_device": repr(device and str(device)),
        "torch.set_num_threads": str(torch.get_num_threads()),
        "torch.use_deterministic_algorithms": str(torch.are_deterministic_algorithms_enabled()),
    }
    for kind in ("cpu", "cuda", "xpu", "mps"):
        is_on = torch.is_autocast_enabled(kind)
        found[f"torch.autocast({kind!r})"] = str(torch.get_autocast_dtype(kind)) if is_on else "off"
    with job_signals.suppress(RuntimeError):  # from 2.9, once the newer precision API is in use
        found["torch.set_float32_matmul_precision"] = repr(torch.get_float32_matmul_precision())
    return found


def _owners(variables: Mapping[str, Any]) -> dict[str, weakref.ref[Any]]:
    import torch

    found = {}
    for name, value in variables.items():
        source = f"L[{name!r}]"
        if inspect.ismethod(value):
            source, value, name = f"{source}.__self__", value.__self__, "self"
        elif name == "args" and type(value) is tuple and value:
            source, value = f"{source}[0]", value[0]
        if name == "self" or issubclass(type(value), torch.nn.Module):
            with job_signals.suppress(TypeError):
                found[source] = weakref.ref(value)
    return found


def _backend(backend: Any) -> str:
    """Its name and options, by which two equal-looking backends are told from different ones."""
    for _ in range(8):
        if hasattr(backend, "compiler_name") and hasattr(backend, "dynamic"):
            break
        inner = getattr(backend, "_torchdynamo_orig_backend", None)  # `_callable` in 2.8
        backend = inner or getattr(backend, "_torchdynamo_orig_callable", backend)
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", "a backend")
    options = {"dynamic": getattr(backend, "dynamic", None)}
    for field in ("config", "kwargs"):
        given = getattr(backend, field, None)
        options.update(given if type(given) is dict else {})
    plain = (f"{k}={v!r}" for k, v in options.items() if type(v) in (bool, int, float, str))
    # A backend without a name is given its repr, address and all.
    return ", ".join([str(name).split(" at 0x")[0].strip("<"), *plain])[:200]


def is_torchs(file: str) -> bool:
    """Whether the file is in torch's package, or in ours."""
    torch_folder = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    return file.startswith((torch_folder, OUR_FOLDER))


def _callers() -> Iterator[FrameType]:
    """This thread's frames that are not torch's, Python's or ours, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return (
        f
        for f in frames
        if not is_torchs(f.f_code.co_filename) and not f.f_code.co_filename.startswith(_LIBRARIES)
    )


def call_site() -> str | None:
    """The innermost frame in the user's own code, or else in any library but torch."""
    callers = [(frame.f_code.co_filename, frame.f_lineno) for frame in _callers()]
    own = (place for place in callers if is_users_file(place[0]) or place[0].startswith("<"))
    return "{}:{}".format(*next(own, callers[0])) if callers else None


def _is_users_call() -> bool:
    return all(
        "-packages" + os.sep not in frame.f_code.co_filename
        for frame in itertools.islice(_callers(), 1)
    )
