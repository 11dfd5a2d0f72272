"""Finds this process's courier, which is not its child."""

import os

import psutil


def own_courier():
    (courier,) = [
        found
        for found in psutil.process_iter(["cmdline"])
        if "torch_otel_exporters.courier.main" in (found.info["cmdline"] or ())
        and found.info["cmdline"][-1] == str(os.getpid())
    ]
    return courier
