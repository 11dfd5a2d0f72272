"""Compiled code that runs on after something that it inlined has changed."""

import gc
import weakref

import pytest
import torch

import torch_otel
from support.models import GUARDS_METHODS, GUARDS_OVERRIDES, Block, Net, both_recorders, compiled

X = torch.ones(2, 4)


def stale_targets(record):
    return [
        e["torch.compile.stale.target"]
        for s in record.spans
        for e in s.events_named("torch.compile.stale")
    ]


@both_recorders
@pytest.mark.parametrize(
    ("owner", "name"), [(Block, "forward"), (Block, "activate"), (torch.nn.Linear, "forward")]
)
def test_a_method_replaced_on_a_class_is_stale(
    record, jobs, monkeypatch, caplog, native, owner, name
):
    record(native_tap=native)
    model = compiled(Net())
    before = model(X)
    monkeypatch.setattr(owner, name, lambda self, x: x + 100)
    if GUARDS_METHODS:
        assert not model(X).equal(before) and stale_targets(record) == []
        assert torch_otel.compilations()[-1].cause_detail.endswith(f".{name} was replaced")
        return
    for _ in range(2):
        assert model(X).equal(before)  # the very fault
        assert stale_targets(record) == [f"{owner.__name__}.{name}"]
    assert [
        f"{owner.__name__}.{name}" in r.getMessage()
        for r in caplog.records
        if r.name == "torch_otel"
    ] == [True]
    assert len(jobs.findings("stale_code")) == 1


def test_an_override_added_to_a_subclass_is_stale(record):
    class Special(Block):
        pass

    net = Net()
    net.blocks[0] = Special()
    record()
    model = compiled(net)
    model(X)
    Special.activate = lambda self, x: x
    model(X)
    assert stale_targets(record) == ["Special.activate"] * (not GUARDS_OVERRIDES)


@both_recorders
def test_a_hook_added_to_a_hookless_submodule_is_stale(record, native):
    record(native_tap=native)
    net = Net()
    model = compiled(net)
    model(X), model(X)
    net.register_forward_hook(lambda *_: None)  # this one runs outside the graph
    net.blocks[1].linear.register_forward_pre_hook(lambda *_: None)
    assert stale_targets(record) == []
    model(X)
    assert stale_targets(record) == ["self.blocks[1].linear (Linear)"]


@both_recorders
def test_no_alarm_for_a_patch_that_no_call_met(record, monkeypatch, native):
    record(native_tap=native)
    net = Net()
    model = compiled(net)
    model(X), model(X)
    with monkeypatch.context() as patch:
        patch.setattr(Block, "forward", lambda self, x: x)
        hook = net.blocks[0].register_forward_hook(lambda *_: None)
        assert stale_targets(record) == []
        hook.remove()
    model(X)
    monkeypatch.setattr(Block, "forward", lambda self, x: x)
    model(X.double().float().requires_grad_())  # Dynamo compiles again, with the new method
    assert stale_targets(record) == []


def test_watching_keeps_no_model_alive(record):
    record()
    net = Net()
    compiled(net)(X)
    reference = weakref.ref(net.blocks[0])
    del net
    torch._dynamo.reset()
    gc.collect()
    assert stale_targets(record) == [] and reference() is None
