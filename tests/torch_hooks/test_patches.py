"""Our hooks in torch: taken out again, failing, or missing."""

import logging
import sys

import torch

import torch_otel
from support.models import both_recorders, compiled, double
from torch_otel import safety


def snapshot():

    prefixes = (
        "torch._dynamo",
        "torch._inductor.async",
        "torch._inductor.output",
        "torch.autograd.prof",
        "torch.optim.opt",
    )
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
    classes = [
        value for module in modules for value in vars(module).values() if isinstance(value, type)
    ]
    owners = [*modules, *classes]
    return {
        (id(o), name): value
        for o in owners
        for name, value in vars(o).items()
        if callable(value) or isinstance(value, classmethod)
    }


@both_recorders
def test_uninstrument_restores_every_original(record, native):
    compiled(double)(torch.ones(2))
    before, finders = snapshot(), list(sys.meta_path)
    record(native_tap=native)(native_tap=native)
    assert sum(value is not before.get(key) for key, value in snapshot().items()) > 10
    torch_otel.uninstrument()
    torch_otel.uninstrument()
    assert [key for key, value in snapshot().items() if value is not before.get(key)] == []
    assert sys.meta_path == finders
    assert torch._C._dynamo.eval_frame.set_guard_complete_hook(None) is None


def test_an_exception_in_a_hook_is_caught_counted_and_logged_once(record, monkeypatch, caplog):
    from torch_otel.adapters.compile.phases import CompileMapper

    record()
    monkeypatch.setattr(CompileMapper, "start_phase", lambda *_: 1 / 0)
    assert compiled(double)(torch.ones(1)) == 2
    assert record.total("torch_otel.errors") == sum(safety.errors.values()) > 1
    assert len([r for r in caplog.records if r.name == "torch_otel"]) == 1
    safety.errors.clear()


def test_a_missing_hook_turns_off_only_its_own_adapter(record, monkeypatch, caplog):
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.delattr(torch._dynamo.guards, "profile_guard_manager")
        record()
    compiled(double)(torch.ones(1))
    assert [
        "guard latency" in r.getMessage() for r in caplog.records if r.name == "torch_otel"
    ] == [True]
    assert record.spans.named("torch.compile") and not record.spans.named("torch.guards.evaluate")
