"""Runs the user's command once with some settings, and reads what it did."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from .. import launch
from .._torch import settings
from .._torch.settings import Setting
from . import measures
from .measures import Trial

_EAGER = 'import torch\ntorch.compiler.set_stance("force_eager")'
_NOT_INHERITED = (
    "OTEL_EXPORTER_",
    "OTEL_TRACES_",
    "OTEL_METRICS_",
    "OTEL_SDK_DISABLED",
    "TORCH_OTEL_ENDPOINT",
    "TORCH_OTEL_RUN_ID",
    "TORCH_OTEL_LAUNCH",
)
_PATIENCE = 40  # seconds for an interrupted trial to end; torchrun gives its ranks 30


def setup_code(chosen: list[Setting]) -> str:
    return "\n".join(["import torch", *settings.code(chosen)]) if chosen else ""


def _environment(folder: Path) -> dict[str, str]:
    """Every trial starts with empty caches, and sends nothing to the user's backend."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
    }
    return {
        "PYTHONHASHSEED": "0",
        **inherited,
        launch.TRIAL: str(folder),
        "TORCH_OTEL_OUTPUT_DIR": str(folder / "run"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
    }


def _stop(job: "subprocess.Popen[bytes]") -> None:
    """End the job's whole process group. A launcher needs time to end its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(job.pid, number)
            job.wait(_PATIENCE)


def run(
    command: list[str], folder: Path, name: str, chosen: list[Setting] | None, steps: int | None
) -> Trial:
    """With None for the settings, nothing is compiled."""
    folder.mkdir()
    setup = _EAGER if chosen is None else setup_code(chosen)
    (folder / launch.TRIAL_FILE).write_text(json.dumps({"setup": setup, "steps": steps}))
    with open(folder / "output", "wb") as output:
        job = subprocess.Popen(
            [sys.executable, "-m", "torch_otel", "run", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_environment(folder),
            start_new_session=True,
        )
    try:
        status = job.wait()
    except BaseException:
        _stop(job)
        raise
    return measures.read(folder, name, chosen or [], status)
