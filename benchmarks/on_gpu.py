"""Checks everything that needs a GPU, in under ten minutes, and installs nothing: `[FOLDER]`.

It needs torch-otel, pytest with its xdist and timeout plugins, hypothesis, psutil and transformers.
The folder gets each part's output, and the run folders of the tests, for tests/test_recordings.py.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 570
if not torch.cuda.is_available():
    sys.exit("torch sees no CUDA device")
machine = f"{torch.cuda.get_device_name()}-torch-{torch.__version__}".replace(" ", "-")
folder = Path(sys.argv[1] if sys.argv[1:] else "gpu-results").absolute()
folder.mkdir(parents=True)
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-rs")
FILES = ("tests/test_device.py", "tests/test_cluster.py")
# Tests that check times have the GPU to themselves. The others mostly start Python and compile.
SHARED = "out_of_memory or graph or capture or window or kernels or backward or synchronisation or initialise"
PARTS = {
    "doctor": ("-m", "torch_otel", "doctor", "--device"),
    "times-and-nccl": (*PYTEST, *FILES, "-k", f"cuda and not ({SHARED})"),
    "graphs-windows-and-memory": (*PYTEST, *FILES, "-n", "4", "-k", f"cuda and ({SHARED})"),
    "triton": (*PYTEST, "tests/adapters/compile/test_other_costs.py", "-k", "tritons_own"),
    "overhead": ("benchmarks/gpu_overhead.py",),
}
variables = os.environ | {"TEST_RECORD_TO": str(folder / machine)}
deadline, failed = time.monotonic() + SECONDS, []
for name, arguments in PARTS.items():
    started, log = time.monotonic(), folder / f"{name}.txt"
    # `timeout` also stops the jobs that a part has started.
    command = [
        "timeout",
        "-k",
        "5",
        str(max(1, int(deadline - started))),
        sys.executable,
        *arguments,
    ]
    with log.open("w") as output:
        status = subprocess.call(command, cwd=ROOT, env=variables, stdout=output, stderr=output)
    verdict = {0: "passed", 124: "ran out of time"}.get(status, "FAILED")
    print(f"== {name} {verdict} in {time.monotonic() - started:.0f} s")
    print(*log.read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)
    failed += [name] * bool(status)
print(f"To replay these runs without a GPU, copy {folder / machine} into tests/recordings/.")
sys.exit(f"not passed: {', '.join(failed)}" if failed else 0)
