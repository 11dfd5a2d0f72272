"""The one table from a recompile's cause to its fix. The first row that fits is used.

A test provokes each row's problem, applies the fix as it is printed, and sees the recompiles stop
and the results stay. Where no row fits there is no fix. No row drops a guard.
"""

# ruff: noqa: E501

import string
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._torch import literals
from .causes import Cause

# These quote the user's values or code, so rows that need them are off without `capture_values`.
PRIVATE_FIELDS = frozenset({"expression", "new", "old", "sources"})


class Row(NamedTuple):
    """Fits a cause of one of these kinds that has all of `needs`, none of `unless`, and the text's fields.

    Facts are words about the kind of variable, how it is used, and the options in force.
    """

    name: str
    kinds: str
    needs: str
    unless: str
    text: str


_WARM_UP = (
    "This recompile is unavoidable, as each variant needs a graph of its own. "
    "Call the function once with each variant during warm-up, so that it does not happen later."
)
_COMPILE_THE_BODY = (
    "The loop over `{expression}` is unrolled, so each length is a new graph. "
    "Compile the loop's body as a function of its own, and leave the loop uncompiled."
)
_COMPILE_THE_WHOLE = (
    "These instances differ in shape. Compile the module that holds them, in place of each one."
)
_LIST_SOURCES = 'Before the first call, in the thread that calls, run `torch.compiler.config.dynamic_sources += ",{sources}"`.'

# fmt: off
TABLE = (
    Row("view", "aliasing", "tensor", "", "Where both are one tensor, pass `{variable}.view_as({variable})` as `{variable}`. A view shares the memory, and is another object."),
    Row("one backend", "backend", "recreated", "", "Create the backend once, and pass that same object to every torch.compile call."),
    Row("same options", "backend", "options", "", "Compile this function once and keep the result, or give every torch.compile call the same backend and options."),
    Row("inside the decorator", "shared_code", "decorator", "", "Put torch.compile inside the decorator that makes `{wrapper}`, directly on each function."),
    Row("before the requests", "concurrent", "", "", "Make this call once on one thread, during warm-up, before the others start."),

    Row("parameter", "shape", "size, parameter", "free parameters, attribute, pinned", "Torch keeps a parameter's shape static. Set `torch._dynamo.config.force_parameter_static_shapes = False` before the first call{and_dynamic}."),
    Row("compile the whole", "shape", "per instance", "", _COMPILE_THE_WHOLE),
    Row("list parameters", "shape", "size, parameter", "listed, pinned", _LIST_SOURCES),
    Row("loop over a size", "shape", "pinned, loop", "", _COMPILE_THE_BODY),
    Row("symbolic schema", "shape", "pinned", "", "An `int` in the schema of `{operator}` makes this size a constant. Declare that argument as `SymInt`."),
    Row("zero or one", "shape", "zero or one", "", "Torch always compiles sizes 0 and 1 apart. Call the function once with each of them during warm-up, so that this does not happen later."),
    Row("no duck sizing", "shape", "equal sizes, duck sizing", "", "Sizes that are equal in the first call are taken to stay equal. Set `torch.fx.experimental._config.use_duck_shape = False` before it."),
    Row("mark", "shape", "size, argument", "parameter, marked, listed, pinned", "Run `{marks}` on the input before each call, the first included."),
    Row("list sizes", "shape", "size", "parameter, marked, listed, pinned", _LIST_SOURCES),
    Row("layout", "shape", "stride, argument, unchanged", "", "Pass `{variable}.clone(memory_format=torch.contiguous_format)` as `{variable}` in every call."),
    Row("each rank", "shape", "few cases", "", _WARM_UP),
    Row("detach", "requires_grad", "argument, no grad", "", "Pass `{variable}.detach()` as `{variable}`; no gradient is recorded in this call anyway."),
    Row("require grad", "requires_grad", "argument, unchanged, floating", "parameter", "Where it has none, pass `{variable}.detach().requires_grad_()` as `{variable}`. Its gradient is then computed too."),
    Row("inference tensor", "type", "inference tensor, argument, unchanged", "", "Pass `{variable}.clone()` as `{variable}` in every call; the copy follows the mode that is on."),
    Row("one kind of number", "type", "number, argument, arithmetic, exact as a float", "", "Pass `float({variable})` as `{variable}` in every call."),
    Row("set it first", "type", "first use, assigned", "", "The function sets `{variable}` on its first call. Give it that value before then{assignment}."),
    Row("one class", "type", "class defined again", "", "Define the class `{name}` once, outside the code that runs again."),
    Row("keep the tensor", "type", "overwritten, fits its tensor", "argument", "Keep the tensor in `{variable}`, and update it in place with `{variable}.fill_(value)`."),
    Row("wait first", "type", "pending collective, argument", "", "Where it comes from a collective, pass `{variable}.wait()` as `{variable}`."),
    Row("view of a parameter", "type", "parameter or not, argument", "", "Pass `{variable}.view_as({variable})` as `{variable}` in every call. A view of a parameter is a plain tensor, and passes gradients on."),
    Row("optional", "type", "few cases", "", _WARM_UP),
    Row("each kind of number", "type", "number", "", _WARM_UP),

    Row("learning rate", "value", "learning rate", "", "Where the optimizer is made, put its learning rate in a tensor: `lr=torch.tensor(lr, dtype=torch.float64)`. Schedulers update it in place."),
    Row("betas", "value", "betas", "", "Before each optimizer step, for each group in its param_groups, run `group['betas'] = tuple(torch.as_tensor(beta, dtype=torch.float64) for beta in group['betas'])`."),
    Row("index outside", "value", "list index, own line", "", "Look up `{expression}` outside the compiled code, and pass the result in."),
    Row("compile a part", "value", "per instance", "arithmetic", "Compile only the parts that do not read it, such as `{part}`, in place of the whole of each."),
    Row("loop body", "value", "loop", "text", _COMPILE_THE_BODY),
    Row("cache outside", "value", "assigned, attribute", "flag, number, per instance", "The function keeps `{variable}` from call to call. Do that caching outside the compiled code, and pass the cached tensor in."),
    Row("flag set first", "value", "flag, assigned", "per instance", "The function sets `{variable}` on its first call. Do that set-up before the first compiled call."),
    Row("each flag", "value", "flag", "per instance", _WARM_UP),
    Row("condition outside", "value", "condition", "", "Work out `{expression}` outside the compiled code, and pass the result in. Each outcome is compiled once."),
    Row("side effect outside", "value", "side effect, own line", "", "Move `{expression}` out of the compiled function, to its caller, and return what that needs."),
    Row("number outside", "value", "number, worked out, own line", "", "Work out `{expression}` outside the compiled code, and pass it in as a tensor: `torch.tensor({expression}{dtype})`."),
    Row("factor", "value", "number, factor, own line", "", "Keep `{variable}` in a tensor, such as `torch.tensor({new}{dtype})`, and multiply the operand by it in place of passing `{expression}`."),
    Row("tensor", "value", "number, arithmetic", "", "Keep `{variable}` in a tensor: give it `torch.tensor({new}{dtype})` where it now gets {new}, and likewise for its other values."),
    Row("tensor counter", "value", "number, counter", "", "Where `{variable}` gets its first value, put that in a tensor, such as `torch.tensor(0{dtype})`. Then `+=` updates it in place."),
    Row("text outside", "value", "text, argument", "condition", "Each text is a constant of the graph. Turn `{variable}` into tensors outside the compiled code, and pass those in."),
    Row("list a number", "value", "whole number, size", "listed, symbolic", _LIST_SOURCES),
    Row("allow dynamic", "value", "whole number, static, argument, passed on", "", "With dynamic=False each value of `{variable}` is a constant. Pass `dynamic=True` to torch.compile instead."),
    Row("one instance", "value", "freed", "per instance", "Create the `{name}` once, outside the code that runs again, and reuse that object."),
    Row("raise the limit", "value", "per instance, at the limit", "", "Each instance needs an entry of its own. Set `torch._dynamo.config.recompile_limit` to at least their number."),
    Row("append outside", "container", "appended", "", "Move `{expression}` out of the compiled function: return the value, and let the caller keep it."),
    Row("join outside", "container", "joined, own line", "", "Work out `{expression}` outside the compiled code, and pass the result in. Its length is then a size, which torch makes dynamic."),
    Row("write outside", "container", "written into, own line", "", "Torch guards on all keys of a dict that the function writes into. Read and write `{expression}` outside the compiled code, and pass only tensors in and out."),
    Row("each key", "container", "few cases", "", _WARM_UP),
    Row("loop over items", "container", "loop", "", _COMPILE_THE_BODY),
    Row("patch first", "function_patched", "patched", "", "If the earlier calls may use the new `{variable}` too, replace it before the first call, and leave it so."),
    Row("define once", "function_patched", "recreated", "per instance", "Create `{variable}` once, outside the code that runs again, and reuse that object."),
    Row("call outside", "function_patched", "passed function", "", "Each function passed as `{variable}` is traced into a graph of its own. Call it outside the compiled code and pass its result in, or call with each during warm-up."),

    Row("one gradless mode", "global_state", "gradless modes", "", "Use `torch.no_grad()` for all of these calls, in place of torch.inference_mode."),
    Row("setting first", "global_state", "setting", "", "Run `{setter}({new})` before the first call, and leave it so. It then applies to the earlier calls too."),
    Row("each mode", "global_state", "few cases", "", _WARM_UP),

    Row("whole, not each", "value, type, container, function_patched", "per instance", "", "Each instance gets a graph of its own. Compile the module that holds them, in place of each one."),
    Row("each kind of input", "dtype, requires_grad, aliasing", "", "", _WARM_UP),
)
# fmt: on

LIMIT_PER_THREAD = (
    "Torch's config is per thread. "
    "Run `torch._dynamo.config.recompile_limit = {limit}` in the thread that makes these calls."
)
UNDER_A_MODE = (
    "Under the mode, call the uncompiled function, and keep the compiled one for the other calls."
)
WITHOUT_TENSORS = "Give it a tensor in its first call."
UNDER_A_PROFILER = "Call it once before the profiler starts."
CUSTOM_PASS = (
    "Make `{setting}` an instance of a subclass of `torch._inductor.custom_graph_pass.CustomGraphPass`, "
    "with a uuid() that changes whenever the pass does."
)


def _words(text: str) -> set[str]:
    return set(filter(None, text.split(", ")))


def row_for(cause: Cause, fields: Mapping[str, str]) -> Row | None:
    for row in TABLE:
        if cause.kind in _words(row.kinds) and _words(row.needs) <= cause.facts:
            wanted = {field for _, field, _, _ in string.Formatter().parse(row.text) if field}
            if not _words(row.unless) & cause.facts and wanted <= fields.keys():
                return row
    return None


def fix_for(causes: Iterable[Cause], capture_values: bool) -> str | None:
    """One sentence or two for each of the first few causes that has a row."""
    texts: dict[str, list[dict[str, str]]] = {}
    for cause in causes:
        fields = {**cause.fields, "variable": cause.variable or ""}
        # A variable with a masked key cannot be typed.
        if literals.DESCRIPTION.search(fields["variable"]):
            del fields["variable"]
        if not capture_values:
            fields = {k: v for k, v in fields.items() if k not in PRIVATE_FIELDS and "[" not in v}
            fields["assignment"] = ""
        if (row := row_for(cause, fields)) and not (texts and row.text == _WARM_UP):
            texts.setdefault(row.text, []).append(fields)
    fixes = (text.format_map(_together(f, alike)) for text, alike in texts.items() for f in alike)
    return " ".join(list(dict.fromkeys(fixes))[:3]) or None


def _together(fields: dict[str, str], alike: list[dict[str, str]]) -> dict[str, str]:
    """Sizes and sources that get the same fix share one sentence."""
    joined = {
        name: separator.join(dict.fromkeys(other[name] for other in alike if name in other))
        for name, separator in (("marks", "; "), ("sources", ","))
    }
    return fields | joined
