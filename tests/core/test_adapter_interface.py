"""A new source of data needs only an adapter, and a place in the list."""

import os
import threading

import pytest
import torch

import torch_otel
from support.models import compiled, double
from support.receiver import wait_for
from torch_otel import safety
from torch_otel.adapters import installed
from torch_otel.core import active
from torch_otel.core.services import Adapter


@pytest.fixture
def add(monkeypatch):
    return lambda *kinds: monkeypatch.setattr(installed, "ADAPTERS", [*kinds, *installed.ADAPTERS])


class Diary(Adapter):
    """Writes down everything that it is told."""

    def install(self, services):
        self.entries, self.tick_threads = ["install"], set()
        services.torch_imported.add(lambda: self.entries.append("torch"))
        services.steps.began.add(lambda step: self.entries.append(f"step {step.number}"))
        services.compile_ended.add(lambda ended: self.entries.append(ended.record.function))

    def tick(self, is_once_a_second):
        self.tick_threads.add(threading.current_thread().name)

    def flush(self, deadline):
        self.entries.append("flush")

    def after_fork(self):
        self.entries = ["forked"]

    def uninstall(self):
        self.entries.append("uninstall")


def test_an_adapter_is_led_through_a_session(record, add):
    add(Diary)
    record()
    diary = active.session.adapter(Diary)
    with torch_otel.step(7):
        compiled(double)(torch.ones(2))
    if not (child := os.fork()):
        os._exit(diary.entries != ["forked"])
    assert os.waitpid(child, 0)[1] == 0
    wait_for(lambda: diary.tick_threads == {"torch-otel"})
    torch_otel.uninstrument()
    assert diary.entries == ["install", "torch", "step 7", "double", "uninstall", "flush"]


class Broken(Adapter):
    def install(self, services):
        for subscribers in (
            services.torch_imported,
            services.steps.exporting,
            services.compile_ended,
        ):
            subscribers.add(self.fail)

    def fail(self, *_):
        raise ZeroDivisionError

    tick = flush = uninstall = fail


class CannotInstall(Adapter):
    pass


def test_one_adapters_failure_stops_no_other(record, add):
    add(CannotInstall, Broken, Diary)
    original = torch._dynamo.eval_frame.set_eval_frame
    record()
    diary = active.session.adapter(Diary)
    with torch_otel.step():
        compiled(double)(torch.ones(2))
    wait_for(lambda: diary.tick_threads)
    assert (
        record.total("torch.compiled_region.calls") == 1 and record.total("torch_otel.errors") > 4
    )
    torch_otel.uninstrument()
    assert record.spans.named("torch.compiled_region") and "uninstall" in diary.entries
    assert torch._dynamo.eval_frame.set_eval_frame is original
    safety.errors.clear()


def test_a_step_says_how_long_it_compiled(record):
    record()
    with torch_otel.step():
        compiled(double)(torch.ones(2))
    compile = record.spans.one("torch.compile")
    seconds = record.spans.one("torch.step")["torch.step.time.compile"]
    assert seconds == pytest.approx((compile.end - compile.start) / 1e9)
