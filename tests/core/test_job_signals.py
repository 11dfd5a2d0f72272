"""The program's signals, handlers and masks work as they do without us."""

import ast
import functools
import signal
from pathlib import Path

import pytest
import torch

import torch_otel
from support.receiver import wait_for
from torch_otel.core import active
from torch_otel_exporters import job_signals


def test_a_handlers_exception_passes_from_every_line_of_ours(jobs):
    lines, hidden = jobs.run("host/signal_at_every_line.py").stdout.split(maxsplit=1)
    assert int(lines) > 300 and hidden.strip() == "[]"


@pytest.mark.parametrize("native", ["1", "0"], ids=["native", "fallback"])
def test_no_alarm_is_lost_in_compiled_calls(jobs, native):
    result = jobs.run("host/alarms_in_compiled_calls.py", env={"TORCH_OTEL_NATIVE_TAP": native})
    # Others lose some too: torch in a guard written in Python, and libraries in their finalizers.
    assert [place for place in result.stdout.split() if "torch_otel" in place] == []


def test_our_threads_take_no_signal(jobs):
    result = jobs.run("host/thread_masks.py")
    assert result.stdout.splitlines() == ["['main']", "['main']", "SIGTERM"]


def could_hide_an_exception(node):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "contextlib.suppress"
    if not isinstance(node, ast.ExceptHandler):
        return False
    first, last = ast.unparse(node.body[0]), ast.unparse(node.body[-1])
    return (
        last != "raise" and "reraise_if_from_handler" not in first and "record_error" not in first
    )


def test_every_except_block_in_a_job_lets_a_handlers_exception_pass(jobs):
    files = [Path(line) for line in jobs.run("host/list_job_modules.py").stdout.splitlines()]
    unguarded = [
        f"{file.name}:{node.lineno}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if could_hide_an_exception(node)
    ]
    assert len(files) > 40 and unguarded == []


class Handlers:
    def method(self, number, frame):
        raise OSError

    def __call__(self, number, frame):
        del number, frame
        raise OSError


def uninstalls_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise OSError


@pytest.mark.parametrize(
    "handler",
    [Handlers(), Handlers().method, functools.partial(Handlers.method, None), uninstalls_itself],
    ids=["object", "method", "partial", "uninstalls itself"],
)
def test_any_kind_of_handler_is_recognised(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(OSError), job_signals.suppress(OSError):
            signal.raise_signal(signal.SIGUSR1)
        with job_signals.suppress(OSError):
            Path("no such file").read_text()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_an_exception_while_a_window_starts_leaves_no_profiler_running(record, monkeypatch):
    def handler(*_):
        raise TimeoutError

    start = torch.profiler.profile.start
    monkeypatch.setattr(
        torch.profiler.profile, "start", lambda p: (start(p), signal.raise_signal(signal.SIGUSR1))
    )
    record()
    previous = signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(TimeoutError), torch_otel.profile():
        pass
    signal.signal(signal.SIGUSR1, previous)
    assert not torch.autograd._profiler_enabled()


def test_a_handler_can_stop_us_while_its_thread_holds_a_lock_that_a_tick_needs(record):
    record(exit_timeout=0.5)
    session = active.session
    with session.services.steps.ledger._lock:
        wait_for(lambda: session._is_ticking)
        torch_otel.uninstrument()
    assert active.session is None
