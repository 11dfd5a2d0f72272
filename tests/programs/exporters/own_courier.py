"""Finds this process's courier, which is not its child."""

import os
import time

import psutil


def own_courier():
    """It has no command line for a moment as it starts."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for found in psutil.process_iter(["cmdline"]):
            command = found.info["cmdline"] or []
            if "torch_otel_exporters.courier.main" in command and command[-1] == str(os.getpid()):
                return found
    raise TimeoutError
