"""Memory over 10 million compiled calls, 100,000 steps and 200 windows; and exit with a dead endpoint.

Hang detection is always on. Steps are timed on CUDA if there is one, and else on the test device.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import torch
from common import accelerator, heading, live_receiver, row, seconds

import torch_otel
from support.jobs import couriers_of

device = accelerator()
torch.set_num_threads(1)
function, x = torch.compile(lambda x, y: (x * y).relu()), torch.ones(4, 4)


def report(stage):
    torch_otel.flush(120)
    # Without mapped files, which the kernel may drop meanwhile, and so hide a leak.
    used = (process.memory_info() for process in (psutil.Process(), *couriers_of(os.getpid())))
    row(stage, *(f"{(memory.rss - memory.shared) / 1e6:.1f}" for memory in used))


def reported(folder):
    """By another process, whose memory is not the job's."""
    command = [sys.executable, "-m", "torch_otel", "report", "--json", folder]
    return json.loads(subprocess.check_output(command))


def step():
    with torch_otel.step():
        device.work(0.5)
        for _ in range(90):
            function(x, x)
    for _ in range(10):
        function(x, x)


with live_receiver() as url, tempfile.TemporaryDirectory() as folder:
    torch_otel.instrument(endpoint=url, output_dir=folder, device_time=True)
    device.start()
    heading("after", "job (MB)", "courier (MB)")
    for number in range(1, 100_001):
        step()
        if number in (1000, 25_000, 50_000, 100_000):
            report(f"{number:,} steps, {number * 100:,} calls")
    healthy = reported(folder)
    assert "hang" not in {finding["kind"] for finding in healthy["findings"]}
    with torch_otel.step():
        time.sleep(7)
        assert reported(folder)["findings"][0]["kind"] == "hang"
    for number in range(1, 201):
        with torch_otel.step(), torch_otel.profile():
            for _ in range(100):
                function(x, x)
        if number in (20, 200):
            report(f"{number} windows more")
    for _ in range(200_000):
        with torch_otel.span("burst"):
            pass
    report("a burst of 200,000 spans")
    torch_otel.uninstrument()
    torch_otel.instrument(endpoint=url)  # now without device time
    for number in range(1, 500_001):
        with torch_otel.step(), torch_otel.span("load", {"rows": number}):
            function(x, x)
        if number in (10_000, 500_000):
            report(f"{number:,} steps with a span, in a new session")
    torch_otel.uninstrument()

with socket.create_server(("127.0.0.1", 0)) as silent:
    torch_otel.instrument(endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}")
    with torch_otel.step():
        time.sleep(1)
    print(f"\nStopping with a hanging endpoint took {seconds(torch_otel.uninstrument):.2f} s")
