"""Prints the threads that would take a signal, in a job and its forked child, then waits for one."""

import os
import signal
import threading

from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import torch_otel


def unblocked_threads():
    wanted = sum(
        1 << number - 1 for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    )
    threads = []
    # After a fork, the SDK joins a thread of its own, which /proc may list for a moment longer.
    others = [t.native_id for t in threading.enumerate() if t is not threading.current_thread()]
    for thread in (os.getpid(), *others):
        with open(f"/proc/self/task/{thread}/status") as status:
            blocked = next(int(line.split()[1], 16) for line in status if "SigBlk" in line)
        if wanted & ~blocked:
            threads.append("main" if thread == os.getpid() else thread)
    assert threading.active_count() >= 3 and not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return threads


torch_otel.instrument(span_exporter=InMemorySpanExporter())
print(unblocked_threads(), flush=True)
if not (child := os.fork()):
    print(unblocked_threads(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
os.kill(os.getpid(), signal.SIGTERM)
print(signal.sigwait({signal.SIGTERM}).name)
