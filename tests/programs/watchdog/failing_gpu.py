"""Dies as soon as its GPU fails, which it does once the courier has read it."""

import os
import time
from pathlib import Path

import torch_otel

torch_otel.instrument()
with torch_otel.step():
    while not any(b"GPU health" in file.read_bytes() for file in Path("runs").glob("*/logs*")):
        time.sleep(0.2)
    Path("gpu-fails").touch()
    os.kill(os.getpid(), 9)
