"""Builds the test device and its process group, and gives the variables that make a program use them."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from torch_otel._torch import tap_build

from .jobs import PROGRAMS

FOLDER = PROGRAMS / "device"
only_simulated = pytest.mark.parametrize("device", ["sim"], indirect=True)
only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def _built(name, *more):
    import torch

    source = FOLDER / name
    flags = [str(source) if flag.endswith("tap.cpp") else flag for flag in tap_build._flags()]
    flags = [flag for flag in flags if flag != "-fvisibility=hidden"] + list(more)
    text = source.read_bytes() + (FOLDER / "meeting.h").read_bytes()
    key = hashlib.sha256(text + f"{flags}{torch.__version__}".encode()).hexdigest()
    library = Path(tempfile.gettempdir(), f"torch-otel-test-device-{os.getuid()}-{key[:16]}.so")
    with open(f"{library}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run(["g++", *flags, "-o", f"{library}.part"], check=True)
            os.rename(f"{library}.part", library)
    return str(library)


def simulated_env():
    group = ("simccl.cpp", "-O0", "-Wno-attributes", "-ltorch_python")
    return {"TEST_DEVICE_LIBRARY": _built("simulated.cpp"), "TEST_GROUP_LIBRARY": _built(*group)}


def need_two(device):
    import torch

    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
