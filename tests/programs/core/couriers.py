"""Counts the couriers of this process and its descendants."""

import psutil


def count():
    own = psutil.Process()
    jobs = {str(process.pid) for process in (own, *own.children(recursive=True))}
    commands = (found.info["cmdline"] or [] for found in psutil.process_iter(["cmdline"]))
    return sum("torch_otel_exporters.courier.main" in c and c[-1] in jobs for c in commands)
