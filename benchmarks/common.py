"""Paired measurements, and a live receiver in a process of its own."""

import contextlib
import importlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
TESTS = str(Path(__file__).parents[1] / "tests")
sys.path.insert(0, TESTS)


@contextlib.contextmanager
def serving(program, *arguments):
    """The first line that the program prints."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [sys.executable, PROGRAMS / program, *arguments]
    variables = {**os.environ, "PYTHONPATH": TESTS}
    with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
        yield process.stdout.readline().strip()


@contextlib.contextmanager
def new_jobs():
    from support.jobs import Jobs

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        jobs = Jobs(Path(folder))
        try:
            yield jobs
        finally:
            jobs.stop_all()


def live_receiver():
    return serving("live_receiver.py")


def accelerator():
    """The tests' interface to CUDA if there is one, and else to their own device."""
    import torch

    from support import devices

    if not torch.cuda.is_available():
        os.environ.update(devices.simulated_env())
    sys.path.insert(0, str(devices.FOLDER))
    return importlib.import_module("accelerator")


def seconds(work, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def paired(baseline, other, pairs):
    """Each pair is measured back to back, and the order alternates, so that drift cancels."""
    results = []
    for index in range(pairs):
        if index % 2:
            second, first = other(), baseline()
        else:
            first, second = baseline(), other()
        results.append((first, second))
    return results


def spread(values, digits=3):
    """The median, and the quartiles around it."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratios(pairs, digits=3):
    return spread([second / first for first, second in pairs], digits)


def interval(values, digits=4):
    """The mean, and the half-width of its 95% confidence interval."""
    freedom = len(values) - 1
    student = 1.96 + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3  # its series
    half = student * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):.{digits}f} ± {half:.{digits}f}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    with open("/proc/cpuinfo") as info:
        model = next((line.partition(":")[2].strip() for line in info if "model name" in line), "")
    print(
        f"\n{model}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {metadata.version('torch')}\n"
    )
    row(*cells)
    row(*["---"] * len(cells))
