"""Why it compiled: real recompiles, and the text that torch gives for them."""

import collections
import itertools
import json
import pathlib
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_otel
from support import spans
from support.findings import on_any_machine
from support.fixes import Fix
from support.models import FIRST_COMPILE_LOOKS_UP, Block, Net, both_recorders, compiled, double
from torch_otel.adapters.compile.cause import Aspect
from torch_otel.adapters.compile.cause_text import describe, without_values
from torch_otel.adapters.compile.guard_causes import classify

X = torch.ones(2, 4)
KINDS = (pathlib.Path(__file__).parents[3] / "docs" / "recompiles.md").read_text()


def last_cause():
    record = torch_otel.compilations()[-1]
    assert record.recompile
    return record.cause, record.cause_detail


@both_recorders
def test_twelve_sizes_reach_the_limit(record, jobs, native):
    record(native_tap=native)
    function = compiled(double, dynamic=False)
    for size in range(2, 14):
        for _ in range(10):
            function(torch.ones(size))
    found = record.spans.named("torch.compile")
    assert found.values("torch.compile.outcome") == ["compiled"] * 8 + ["limit_reached"]
    assert found.values("torch.compile.cause") == [None] + ["shape"] * 8
    assert found.values("torch.compile.headroom") == [7, 6, 5, 4, 3, 2, 1, 0, 0]
    assert found[-1].error is None and found[-1]["code.function.name"] == "double"
    assert record.lookups() == {"hit": 72, "eager": 39, "miss": 8 + FIRST_COMPILE_LOOKS_UP}
    assert (
        record.total(
            "torch.cache_lookup.calls",
            {"torch.cache_lookup.result": "eager", "code.function.name": "double"},
        )
        == 39
    )
    assert (
        len(found[3].events_named("torch.compile.guard_failures")[0]["torch.guards.failures"]) == 2
    )
    findings = jobs.findings()
    assert [f["seconds"] for f in findings] == sorted(
        (f["seconds"] for f in findings), reverse=True
    )
    by_kind = {finding["kind"]: finding["message"] for finding in on_any_machine(findings)}
    assert list(by_kind) == ["eager_fallback"]
    assert (
        "double hit the recompile limit of 8 after 7 recompiles (shape)"
        in by_kind["eager_fallback"]
    )
    assert "39 later calls ran eagerly" in by_kind["eager_fallback"]


def test_headroom_follows_the_limit_in_force(record):
    record()
    with torch._dynamo.config.patch(recompile_limit=3):
        compiled(double)(X)
    assert torch_otel.compilations()[0].headroom == 2


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2


def test_a_changed_layout_is_not_blamed_on_sizes():
    text = "0/0: tensor 'x' {} mismatch at index 0. expected 4, actual 1"
    assert ".stride(" in describe(classify(text.format("stride")))
    assert ".shape[" in describe(classify(text.format("size")))


def test_a_counter_in_forward(record):
    record()
    model = compiled(Counting())
    model(X), model(X)
    assert last_cause() == ("value", "self.calls changed from 0 to 1")
    compile = record.spans.named("torch.compile")[1]
    assert compile["torch.compile.cause_source"] == "self.calls += 1"
    assert (
        compile["torch.compile.cause_location"]
        == f"{__file__}:{Counting.forward.__code__.co_firstlineno + 1}"
    )


def uses(x, extra=None):
    if isinstance(extra, dict):
        return x + len(extra) if "a" in extra else x
    if isinstance(extra, list):
        return x + sum(extra)
    return x + 1 if extra is None or extra in (True, "add") else x - 1


@pytest.mark.parametrize(
    ("first", "second", "cause", "detail"),
    [
        ((X,), (X.double(),), "dtype", "x.dtype changed from float32 to float64"),
        ((X,), (X.bfloat16(),), "dtype", "x.dtype changed from float32 to bfloat16"),
        ((X,), (torch.ones(3, 4),), "shape", "x.shape[0] changed from 2 to 3"),
        ((X,), (torch.ones(2),), "shape", "x.ndim changed from 2 to 1"),
        ((X,), (torch.ones(4, 2).T,), "shape", "x.stride(0) changed from 4 to 1"),
        ((X,), (X.to("meta"),), "device", "x.device changed from cpu to meta"),
        (
            (X,),
            (X.clone().requires_grad_(),),
            "requires_grad",
            "x.requires_grad changed from False to True",
        ),
        (
            (X,),
            (torch.nn.Parameter(X, False),),
            "type",
            "type(x) changed from Tensor to Parameter",
        ),
        ((X, None), (X, "add"), "type", "type(extra) changed from None to str"),
        (
            (X, "add"),
            (X, "a # b"),
            "value",
            "extra changed from <str of length 3> to <str of length 5>",
        ),
        ((X, True), (X, False), "value", "extra changed"),
        ((X, [X]), (X, [X, X + 1]), "container", "len(extra) changed from 1 to 2"),
        ((X, {"a": 1}), (X, {"b": 1}), "container", "extra"),
    ],
)
def test_each_kind_of_change(record, first, second, cause, detail):
    record()
    function = compiled(uses)
    function(
        *(
            a.copy()
            if isinstance(a, dict)
            else [t.clone() for t in a]
            if isinstance(a, list)
            else a
            for a in first
        )
    )
    function(*second)
    assert last_cause()[0] == cause and detail in last_cause()[1]


@pytest.mark.parametrize(
    ("mode", "word"), [(torch.no_grad, "grad_mode"), (lambda: torch.autocast("cpu"), "autocast")]
)
def test_global_state(record, mode, word):
    record()
    function = compiled(double)
    function(X)
    with mode():
        function(X)
    assert last_cause()[0] == "global_state" and word in last_cause()[1]


def helper(x):
    return x + 1


def calls_helper(x):
    return torch.sin(helper(x))


def test_each_cause_is_exported_with_its_fields_and_none_is_taken_for_another(record):
    def function(xs, n, a, b):
        return (xs[0] + 1 if a.mode else xs[0]) * (n if b.mode else n + 1)

    record()
    for x, n, mode in ((X, 0, True), (X.double(), 1, False)):
        compiled(function, dynamic=False)([x], n, *(types.SimpleNamespace(mode=mode) for _ in "ab"))
    changes = record.spans.named("torch.compile")[1].events_named("torch.compile.change")
    fields = ("cause_variable", "change.aspect", "change.old", "change.new")
    assert {tuple(change[f"torch.compile.{name}"] for name in fields) for change in changes} == {
        ("xs[0]", "dtype", "float32", "float64"),
        ("n", "value", "0", "1"),
        ("a.mode", "value", "True", "False"),
        ("b.mode", "value", "True", "False"),
    }


def test_at_the_limit_warm_up_is_not_advised_and_the_advised_limit_is_enough(record, jobs):
    def serve():
        function = compiled(double, fullgraph=True, dynamic=False)
        for rank, kind, mode in itertools.product(
            (1, 2, 3), (torch.half, torch.float), (True, False)
        ):
            with torch.set_grad_enabled(mode):
                function(torch.ones([2] * rank, dtype=kind))

    record()
    with pytest.raises(Exception, match=r"fullgraph|limit"):
        serve()
    torch_otel.flush(120)
    (finding,) = jobs.findings("eager_fallback")
    assert all(
        name in finding["message"] for name in ("grad_mode", "x.dtype", "x.ndim", "an error")
    )
    assert "warm-up" not in finding["fix"]
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=8):
        Fix(finding["fix"]).apply_settings()
        serve()


@pytest.mark.parametrize("capture_values", [True, False])
def test_a_key_on_the_way_to_a_closure_is_in_no_fix(record, capture_values):
    def scaled_by(factor):
        return lambda x: x * factor

    record(capture_values=capture_values)
    table = {}
    function = compiled(lambda x: table["some@one.org"](x) + 1, dynamic=False)
    for factor in (2, 3):
        table["some@one.org"] = scaled_by(factor)
        function(X)
    recompile = record.spans.named("torch.compile")[1]
    assert "some@one" not in json.dumps([recompile.attributes, recompile.events])


def test_a_size_of_one_is_not_told_to_be_marked_dynamic_when_values_are_hidden(record):
    record(capture_values=False)
    for rows in (4, 1):
        compiled(double)(torch.ones(rows))
    assert "maybe_mark_dynamic" not in torch_otel.compilations()[-1].fix


def test_the_line_of_a_tensor_is_one_that_uses_it_and_not_one_that_passes_it_on(record):
    def inner(ids):
        return ids + 1

    def outer(**given):
        names = [name for name in given if given.get(name) is not None and given[name].ndim]
        return inner(**given) * len(names)

    record()
    for length in (3, 4):
        compiled(outer)(ids=torch.ones(length))
    assert record.spans.named("torch.compile")[1]["torch.compile.cause_source"] == "return ids + 1"


def test_patched_functions(record, monkeypatch):
    record()
    function, net = compiled(calls_helper), Net()
    function(X)
    monkeypatch.setitem(globals(), "helper", lambda x: x + 2)
    function(X)
    assert last_cause() == ("function_patched", "helper was replaced")
    monkeypatch.setattr(torch, "sin", torch.cos)
    function(X)
    assert last_cause() == ("function_patched", "torch.sin was replaced")
    model = compiled(net)
    model(X)
    net.blocks[1].forward = double
    model(X)
    assert last_cause() == (
        "function_patched",
        "self.blocks[1].forward was replaced on the instance",
    )
    assert not record.spans.named("torch.stale_code")


def test_the_cause_comes_from_the_closest_entry(record):
    def forward(x, cache):
        return x * 2 if cache is None else x + cache

    record()
    function = compiled(forward, dynamic=False)
    function(torch.ones(5), None)  # prefill
    function(torch.ones(1), torch.ones(1))  # decode
    function(torch.ones(7), None)
    assert last_cause() == ("shape", "x.shape[0] changed from 5 to 7")
    function(torch.ones(1), torch.ones(2))
    assert last_cause() == ("shape", "cache.shape[0] changed from 1 to 2")
    assert record.spans.named("torch.compile").values("torch.compile.cause_entry") == [
        None,
        "0/0",
        "0/0",
        "0/1",
    ]


def test_the_diagnosis_changes_none_of_the_users_objects(record):
    record()
    function = compiled(lambda x, table: x + table["a"] if "a" in table else x)
    function(X, collections.defaultdict(int, a=1))
    table = collections.defaultdict(int, b=1)
    function(X, table)
    assert last_cause()[0] == "container" and table == {"b": 1}


def test_promotion_to_a_dynamic_shape_and_a_symbolic_guard(record):
    record()
    function = compiled(double)
    for rows in (2, 3, 1):
        function(torch.ones(rows, 4))
    (event,) = record.spans.named("torch.compile")[1].events_named("torch.compile.dynamic_shape")
    assert (event["torch.dynamic_shape.variable"], event["torch.dynamic_shape.dimension"]) == (
        "x",
        "0",
    )
    assert last_cause()[0] == "shape" and "x.shape[0] is 1" in last_cause()[1]


def test_the_users_function_is_named_not_a_wrapper(record):
    def decorate(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    class Decorated(Block):
        @decorate
        @torch.no_grad()
        def forward(self, x):
            return x + 1

    record()
    for target in (
        decorate(double),
        Decorated(),
        torch.nn.Sequential(Block()),
        torch.no_grad()(helper),
    ):
        compiled(target)(X)
    names = [c.function for c in torch_otel.compilations()]
    assert names == ["double", "Decorated.forward", "Sequential.forward", "helper"]


def test_capture_values_off_keeps_values_and_source_out(record):
    def function(x, table, word):
        secret_variable = table["key-31337"]
        print(end="")
        return x * secret_variable if word == "swordfish" else x

    def backend(graph, inputs):
        raise ValueError("swordfish")

    record(capture_values=False)
    target = compiled(function)
    for value, word, size in (
        (31337, "swordfish", 2),
        (31338, "swordfish", 2),
        (1, "tuna-31337", 31337),
    ):
        target(torch.ones(size), {"key-31337": value}, word)
    with pytest.raises(Exception, match="swordfish"), torch_otel.step():
        compiled(double, backend=backend)(X)
    with torch_otel.profile(record_shapes=True):
        torch.ones(31337).neg()
    assert "value" in record.spans.values("torch.compile.cause")
    texts = [
        [
            s.name,
            s.error,
            [v for v in s.attributes.values() if not isinstance(v, (int, float))],
            s.events,
        ]
        for s in record.spans
    ]
    everything = json.dumps(texts) + repr([c.cause_detail for c in torch_otel.compilations()])
    everything += str(
        [m for _, m in spans.items(spans.requests_in(record.folder), "Metrics", "metrics")]
    ).replace("3133", "")
    for secret in ("3133", "swordfish", "* secret_variable", "print(end"):
        assert secret not in everything


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0/0: ___check_obj_id(fn, 139870659812992), type=<class 'function'>", "function_patched"),
        ("0/0: fn.__closure__[0].cell_contents == 1", "value"),
        ("0/0: ___check_obj_id(self.training, 94117), type=<class 'bool'>", "value"),
        ("0/1: ___check_type_id(self._modules['a'], 93), type=<class 'torch.nn.Linear'>", "type"),
        ("0/1: 2 <= n  # return x * n  # a.py:3 in f", "value"),
        ("0/1: (x.size()[0] % 8) == 0", "shape"),
        ("0/1: KeyError on kwargs['mask']", "container"),
        ("0/1: list(dict.keys(kwargs))[0] == 'a'", "container"),
        ("0/1: ___dict_version(G['table']) == 3", "container"),
        (
            "0/1: tensor 'x' device index mismatch. expected device index to be 0, actual 1",
            "device",
        ),
        (
            "0/1: tensor 'x' Tensor device index mismatch. Expected device index to be 0, actual 1",
            "device",
        ),
        ("0/1: utils_device.CURRENT_DEVICE == None", "global_state"),
        ("0/1: ___check_torch_function_mode_stack()", "global_state"),
        ("0/1: Cache line invalidated because L['f'].__code__ got deallocated", "function_patched"),
        ("0/1: Duplicate tensors found: ['a', 'b']", "aliasing"),
        ("0/1: BACKEND_MATCH failure: a != b", "backend"),
    ],
)
def test_guard_texts(text, cause):
    found = classify(text)
    assert found.kind == cause and "139870659812992" not in describe(found)


def test_unknown_text_is_kept():
    cause = classify("0/3: the moon is full")
    assert (cause.aspect, describe(cause)) == (Aspect.OTHER, "the moon is full")


PIECES = [
    "tensor '",
    "' size mismatch",
    "___check_obj_id(",
    "len(",
    " == ",
    "x",
    ", 1)",
    "#",
    "'",
    "\n",
    "[",
    ".size()",
    "0/1: ",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12).map("".join))
def test_any_text_gets_a_cause_on_one_line(text):
    for cause in (classify(text), without_values(classify(text))):
        assert f"`{cause.kind}`" in KINDS and describe(cause) and "\n" not in describe(cause)
