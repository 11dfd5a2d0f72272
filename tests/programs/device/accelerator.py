"""One interface to CUDA and to the test device, which is used if TEST_DEVICE_LIBRARY is set."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import os
import types

import torch

LIBRARY = os.environ.get("TEST_DEVICE_LIBRARY")
DEVICE = "sim" if LIBRARY else "cuda"
Counts = collections.namedtuple(
    "Counts", "syncs calls_in_capture events_made events_destroyed captures_spoilt"
)


def _register():
    library = ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)
    library.set_operator_time.argtypes = [ctypes.c_int64]
    library.falsify_clock.argtypes = [ctypes.c_double]
    library.is_in_use.restype = ctypes.c_bool
    torch.utils.rename_privateuse1_backend(DEVICE)
    library.start(DEVICE.upper().encode())
    backend = types.ModuleType(f"torch.{DEVICE}")
    vars(backend).update(
        is_available=lambda: True,
        is_initialized=lambda: library.is_in_use(0) or library.is_in_use(1),
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda *_: None,
        manual_seed_all=lambda _: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        set_device=torch.accelerator.set_device_index,
        stream=lambda stream: stream,
        Stream=torch.Stream,
        Event=torch.Event,
    )
    torch._register_device_module(DEVICE, backend)
    torch.utils.generate_methods_for_privateuse1_backend()
    return library


simulated = _register() if LIBRARY else None


def counts(device=0):
    """Only the test device counts. On CUDA, a call that breaks a capture raises."""
    if simulated:
        return Counts(*(simulated.counter(device, n) for n in range(len(Counts._fields))))._asdict()
    return None


@functools.cache
def _cycles_per_millisecond():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first also wakes the GPU's clock
        start.record()
        torch.cuda._sleep(10**9)
        end.record()
        end.synchronize()
    return 10**9 / start.elapsed_time(end)


def start():
    """Use the device for the first time, and leave it idle."""
    rank = int(os.environ.get("RANK", "0"))
    torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    kept = torch.ones(4, device=DEVICE)
    work(1)
    torch.accelerator.synchronize()
    return kept


@functools.cache
def _launcher(holds_gil):
    return (ctypes.PyDLL if holds_gil else ctypes.CDLL)(LIBRARY).work


def work(milliseconds, kernels=1, holds_gil=False):
    """Keep the current stream busy, and return at once unless the launch queue is full.

    Inductor's launcher holds the GIL meanwhile (torch/csrc/inductor/static_launcher/cuda.cpp).
    """
    if simulated:
        _launcher(holds_gil)(ctypes.c_int64(int(milliseconds * 1e6)), kernels)  # line: launch
    else:
        for _ in range(kernels):
            torch.cuda._sleep(int(milliseconds / kernels * _cycles_per_millisecond()))


@contextlib.contextmanager
def capture():
    graph = torch.accelerator.Graph() if simulated else torch.cuda.CUDAGraph()
    with torch.Stream(DEVICE):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


@functools.cache
def simccl():
    """The test device's process group. Torch's hook records it, on a torch that has one."""
    path = os.environ["TEST_GROUP_LIBRARY"]
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("simccl", path)
    )
    spec.loader.exec_module(module)
    c10d = torch._C._distributed_c10d
    has_hook = hasattr(c10d, "FlightRecorderHook")
    is_recorded = not has_hook and os.environ.get("TORCH_FR_BUFFER_SIZE") != "0"
    module.configure(has_hook or "TEST_RANGES_AS_IN_NCCL2" in os.environ, is_recorded)
    if not has_hook:
        c10d._dump_nccl_trace_json = module.dump

    def create(options, _):
        ranks = options.global_ranks_in_group or list(range(options.group_size))
        return module.create(options.group_rank, options.group_size, options.group_id, str(ranks))

    torch.distributed.Backend.register_backend("simccl", create, True, [DEVICE])
    return module


def join_group(**options):
    """NCCL's, or its like on the test device. The ranks leave this together."""
    if simulated:
        simccl()
    torch.distributed.init_process_group("simccl" if simulated else "nccl", **options)
    torch.distributed.all_reduce(torch.ones(4, device=DEVICE))
    torch.accelerator.synchronize()
