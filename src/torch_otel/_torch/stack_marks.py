"""What a frame of torch's, or of a library around it, says that a thread is doing.

The files and functions are those of torch 2.8 to 2.16. Torch itself is not imported, since this
runs in the courier.
"""

import functools
import re
from collections.abc import Sequence

from ..user_code import is_users_file

WORKER_LOOP = "worker_loop"
CLOSURE = "closure"  # Lightning and LBFGS run the whole step inside the optimizer's
# In anomaly mode, autograd calls this for every operator that it records.
ANOMALY_MODE = "torch.fx.traceback.format_stack"

# Each is matched against `file:function`, and the first that matches counts.
_MARKS = {
    "compile": r"torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py:.*(__call__|_compile|compile_fx\w*)$",
    WORKER_LOOP: r"torch/utils/data/_utils/worker\.py:_worker_loop",
    "input": r"torch/utils/data/(dataloader|_utils/fetch)\.py:",
    "weights": r"""torch/serialization\.py:load$ | /safetensors/.*load | :(.*\.)?from_pretrained$
        | torch/nn/modules/module\.py:(Module\.)?load_state_dict | checkpoint/state_dict_loader\.py:""",
    "checkpoint": r"""torch/serialization\.py:save$ | checkpoint/state_dict_saver\.py:
        | /safetensors/.*save | :(.*\.)?save_pretrained$""",
    "process_group": r"""distributed_c10d\.py:(init_process_group|new_group)$ | device_mesh\.py:init_device_mesh
        | nn/parallel/distributed\.py:(DistributedDataParallel\.)?__init__""",
    "collective": r"torch/distributed/distributed_c10d\.py:",
    "profiler": r"torch/profiler/profiler\.py:",
    "backward": r"torch/autograd/(__init__|graph)\.py:(backward|grad|_engine_run_backward)$",
    CLOSURE: r"(lightning|torch/optim)/.*:.*[cC]losure | lightning/(pytorch/)?loops/optimization/",
    "optimizer": r"torch/(optim/|amp/grad_scaler|nn/utils/clip_grad)",
    # Outside a module, the functions that are left out here prepare data.
    "forward": r"""torch/nn/modules/module\.py:.*_call_impl$ | torch/nn/modules/loss\.py:
        | torch/nn/functional\.py:(?!pad|interpolate|grid_sample|affine_grid|unfold)
        | torch/_dynamo/eval_frame\.py:.*(compile_wrapper|__call__)$""",
    "imports": r"^<frozen\ importlib\._bootstrap>:_find_and_load$",
    "idle": r"/asyncio/base_events\.py:.*_run_once$",
}
_PATTERNS = {mark: re.compile(pattern, re.VERBOSE) for mark, pattern in _MARKS.items()}
_WRAPPERS = (
    "nn/modules/module.py",
    "utils/_contextlib.py",
    "torch/_compile.py",
    "_dynamo/eval_frame.py",
)
_CALLS_A_GROUP = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/utils.py",
    "torch/nn/parallel/distributed.py",
)
_TENSOR_CODE = re.compile(r"/torch/(?!utils/(tensorboard|data)|serialization|cuda/memory)")


@functools.lru_cache(maxsize=8192)
def mark_of(file: str, function: str) -> str:
    place = f"{file}:{function}"
    return next((mark for mark, pattern in _PATTERNS.items() if pattern.search(place)), "")


def compiled_part(frames: Sequence[tuple[str, int, str]]) -> int | None:
    """Where the frames of a compiled function's call begin, unless a graph is running in it.

    Dynamo calls each graph through the wrapper that also runs a function which is disabled for it.
    """
    start = None
    for index, (file, _, function) in enumerate(frames):
        if not file.endswith("_dynamo/eval_frame.py"):
            continue
        if function.endswith("compile_wrapper"):
            start = index + 1 if start is None else start
        elif start is not None and function.rpartition(".")[2] == "_fn":
            called = frames[index + 1][0] if frames[index + 1 :] else file
            if not is_users_file(called):
                return None
    return start


def waits_for_peers(innermost_file: str) -> bool:
    """Whether a thread that stays in this file is inside a call to a process group."""
    return innermost_file.endswith(_CALLS_A_GROUP)


def works_on_tensors(file: str) -> bool:
    return bool(_TENSOR_CODE.search(file))


def only_passes_a_call_on(file: str) -> bool:
    return file.endswith(_WRAPPERS)
