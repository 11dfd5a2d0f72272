"""Steps that optimizers mark, with no step() in the program."""

import time

import pytest
import torch

import torch_otel
from support.models import Net, both_recorders, compiled

X = torch.ones(2, 4)


def train(optimizers, steps, model, update=None):
    for batch in torch.utils.data.DataLoader([X] * steps, batch_size=None):
        with torch.profiler.record_function("mine"):
            model(batch).sum().backward()
        for optimizer in optimizers:
            (update or optimizer.step)()


def test_optimizer_steps_mark_the_steps(record):
    record()
    net = Net()
    train([torch.optim.SGD(net.parameters())], 3, compiled(net))
    torch_otel.uninstrument()
    found = record.spans
    assert found.named("torch.step").values("torch.step.number") == [0, 1, 2]
    assert found.one("torch.compile").parent == found.named("torch.step")[0].id
    assert not found.orphans()
    assert found.tree(lambda span: span.trace == found[-1].trace).splitlines() == [
        "torch.step",
        "  enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
        "  mine",
        "    torch.cache_lookup Net.forward",
        "    torch.compiled_region Net.forward",
        "      torch.pregraph_bytecode",
        "  Optimizer.step#SGD.step",
    ]
    assert set(found.values("torch.range.kind")) == {None, "dataloader", "user", "optimizer"}


class Inlinable(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.mul_(0.5)


@both_recorders
@pytest.mark.parametrize("kind", ["two", "compiled", "inlined", "whole step", "one idle"])
def test_one_step_however_the_optimizers_are_arranged(record, kind, native):
    record(native_tap=native)
    net = Net()
    first = (
        Inlinable(net.parameters(), {}) if kind == "inlined" else torch.optim.Adam(net.parameters())
    )
    second = torch.optim.SGD(net.parameters()) if kind in ("two", "one idle") else None
    if kind == "whole step":
        whole = compiled(lambda: (net(X).sum().backward(), first.step()))
        for _ in range(4):
            whole()
    else:
        update = compiled(first.step) if kind in ("compiled", "inlined") else None
        train([first, second] if kind == "two" else [first], 4, net, update)
    torch_otel.uninstrument()
    found = record.spans
    steps = found.named("torch.step")
    assert steps.values("torch.step.number") == [0, 1, 2, 3] and {
        span.kind for span in found if not span.parent
    } == {"torch.step"}
    if kind == "two" and native:
        assert [
            len(found.children(step).having("torch.range.kind", "optimizer")) for step in steps
        ] == [2] * 4


@both_recorders
def test_optimizers_that_step_unevenly_leave_each_call_in_its_own_step(record, native):
    record(native_tap=native)
    net = Net()
    model = compiled(net)
    critic, generator = torch.optim.SGD(net.parameters()), torch.optim.SGD(net.parameters())
    for optimizer in [critic, critic, critic, generator] * 2 + [critic]:
        model(X).sum().backward()
        optimizer.step()
    torch_otel.uninstrument()
    found = record.spans
    regions = found.named("torch.compiled_region")
    ranges = found.having("torch.range.kind", "optimizer")
    assert (len(regions), len(ranges)) == (9, 9 * native)
    for span in (*regions, *ranges):
        step = found.parent_of(span)
        assert step.start <= span.start <= step.end
    assert {span.parent for span in regions} == {step.id for step in found.named("torch.step")}


def test_a_flush_inside_an_automatic_step_does_not_shorten_it(record):
    record()
    optimizer = torch.optim.SGD(Net().parameters())
    before = time.time_ns()
    torch_otel.flush(60)
    optimizer.step()
    assert record.spans.one("torch.step").start < before


def test_an_explicit_step_takes_over(record):
    record()
    net = Net()
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(2):
        with torch_otel.step():
            train([optimizer], 2, net)
    assert [
        (s["torch.step.number"], s["torch.step.source"]) for s in record.spans.named("torch.step")
    ] == [(0, "explicit"), (1, "explicit")]
    assert not record.spans.named("torch.outside_steps")


def test_work_after_the_last_optimizer_step_is_not_called_a_step(record):
    record()
    net = Net()
    train([torch.optim.SGD(net.parameters())], 1, net)
    with torch_otel.span("evaluate"):
        pass
    found = record.spans
    assert (
        len(found.named("torch.step")) == 1
        and found.parent_of(found.one("evaluate")).name == "torch.outside_steps"
    )
