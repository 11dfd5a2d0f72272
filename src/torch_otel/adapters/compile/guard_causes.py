"""Reads a cause out of torch's text for a guard that failed."""

import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._torch import literals
from ..._torch.guard_text import first_variable, parse_reason, readable, without_addresses
from ..._torch.guard_tree import MISSING, LeafFailure, age, distance
from ..._torch.tensor_guards import DEVICES
from .cause import Aspect, Cause, Use

Lookup = Callable[[str], Any]  # a guard source's value now, or MISSING

_TENSOR = re.compile(r"tensor '(?P<name>.*)' (?:Tensor )?(?P<what>[a-z_ ]+?) mismatch(?: at index (?P<index>\d+))?"
                     r"\.?(?: [Ee]xpected (?:device index to be )?(?P<old>.*?)"
                     r"(?:, actual (?P<new>.*?))?)?(?:\. .*)?")  # fmt: skip
_OF_A_TENSOR = {
    "size": Aspect.SIZE,
    "stride": Aspect.STRIDE,
    "rank": Aspect.RANK,
    "dtype": Aspect.DTYPE,
}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
           "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}  # fmt: skip
_FUNCTION_PARTS = re.compile(r"\.__(?:code|func|closure|defaults|kwdefaults)__.*")
_SIZE = r"[A-Za-z_][\w.\[\]'\"]*\.size\(\)\[\d+\]"
_LITERAL = (
    r"[-\d(\[{].*|<(?:str|bytes) of .*|frozenset\(.*|device\(.*|True|False|inf|nan|torch\.\w+"
)
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.CodeType)
# For these, the aspect and the variable are all that the text tells. The first that fits counts.
_PLAIN_GUARDS = [
    (re.compile(pattern), aspect)
    for pattern, aspect in (
        (r"check_overlapping|check_no_aliasing|Duplicate tensor", Aspect.ALIASING),
        (r"_dynamo_\w+_indices|_dynamo_shape_ids|_dynamo_unbacked", Aspect.SIZE_RELATION),
        (
            r"___check_metadata|SUBCLASS_METADATA|__tensor_flatten__|\._spec\b|\.placements\b",
            Aspect.TENSOR_KIND,
        ),
        (r"DTensorSpec|\.raw_repr\(\)|DISPATCH_KEY_SET", Aspect.TENSOR_KIND),
        (r"\(\) is not None$", Aspect.OBJECT),
        (r"___normalize_(?:range|count)_iter|_ITERATOR_MATCH", Aspect.CONTENTS),
    )
]
_GLOBAL = re.compile(
    r"GLOBAL_STATE|___check_global_state|CURRENT_DEVICE|torch_function_mode_stack|"
    r"top_saved_tensors_hooks|_functorch\.|forward_ad\._current_level|___get_current_stream|"
    r"autograd\.forward_ad|FUNCTORCH|torch\._C\.|_global_(?:forward|backward)_(?:pre_)?hooks|os\.environ|TORCH_FUNCTION"
)
_CONTAINER = re.compile(
    r"\blen\(|___dict_(?:contains|version)|dict\.keys\(|\.keys\(\)|__contains__|\bhasattr\(|"
    r"___tuple_iterator_len|___key_to_id|^(?:Key|Index)Error on |^not [^ ]+$|^getattr failed|"
    r"___set_contains|___frozenset|failed on source|\bin [^ ]+$|^Incorrect (?:type|dict)|PyDict_Size"
)


def show(value: Any) -> str | None:
    """Only values whose repr is short, and runs none of the user's code."""
    if type(value) in (str, bytes):
        return literals.describe(value)
    if value is None or type(value) in (bool, int, float) or type(value).__name__ == "dtype":
        return repr(value)[:80] if not isinstance(value, int) or abs(value) < 1 << 256 else None
    return None


def about(
    aspect: Aspect, source: str | None, old: str | None = None, new: str | None = None, **more: Any
) -> Cause:
    return Cause(aspect, source and readable(source), old, new, source=source or "", **more)


def _of_a_tensor(
    source: str, what: str, index: str | None, old: str | None, new: str | None
) -> Cause:
    if what == "requires_grad":
        was = (old or "").endswith(("1", "True"))
        return about(Aspect.REQUIRES_GRAD, source, str(was), str(not was))
    if what == "dispatch key set":
        before, after = (set(re.findall(r"\w+", keys or "")) for keys in (old, new))
        old, new = ("/".join(sorted(keys & DEVICES)).lower() for keys in (before, after))
        if old and new and old != new:
            return about(Aspect.DEVICE, source, old, new)
        changed = sorted(before ^ after)
        if changed and all(
            key.startswith(("Autocast", "Autograd", "ADInplace")) for key in changed
        ):
            return Cause(
                Aspect.MODE, "autocast" if changed[0].startswith("Autocast") else "inference mode"
            )
        return about(Aspect.TENSOR_KIND, source, guard=", ".join(changed))
    if what == "dtype":
        old, new = (kind and _DTYPES.get(kind.removeprefix("c10::"), kind) for kind in (old, new))
    aspect = Aspect.DEVICE if "device" in what else _OF_A_TENSOR.get(what, Aspect.TENSOR_KIND)
    return about(aspect, source, old, new, dimension=int(index or 0))


def _of_sizes(guard: str, text: str, lookup: Lookup) -> Cause:
    sizes = list(dict.fromkeys(re.findall(_SIZE, guard)))
    text = text.replace(".size()[", ".shape[")
    if len(sizes) == 1 and (
        found := re.fullmatch(
            r"2 <= S|S (?:>= 2|!= [01]|> 1|== (\d+))", guard.replace(sizes[0], "S")
        )
    ):
        source, _, index = sizes[0][:-1].rpartition(".size()[")
        cause = about(
            Aspect.SIZE, source, found[1], show(lookup(sizes[0])), dimension=int(index), guard=text
        )
        return cause.knowing(is_marked=True, use=Use.CONSTANT if found[1] else Use.UNKNOWN)
    now = [f"{readable(size)} is {value}" for size in sizes if type(value := lookup(size)) is int]
    cause = about(
        Aspect.SIZE_RELATION,
        first_variable(guard),
        None,
        ", ".join(now[:3]).replace(".size()[", ".shape[") or None,
        guard=text,
    )
    # Sizes that happened to be equal when they were first seen are taken to stay so.
    return cause.knowing(use=Use.FREE) if re.fullmatch(rf"{_SIZE} == {_SIZE}", guard) else cause


def _of_a_container(guard: str, text: str, lookup: Lookup) -> Cause:
    if member := re.fullmatch(r"(not )?___dict_contains\((.+?), (.+)\)", guard):
        source, key = member[3].removesuffix(".__dict__"), member[2].strip("'\"")
        if source != member[3] and (
            key == "forward" or callable(lookup(f"{member[3]}[{member[2]}]"))
        ):
            return Cause(Aspect.FUNCTION, f"{readable(source)}.{key}", new="instance")
        return about(
            Aspect.CONTENTS, source, guard=f"it {'gained' if member[1] else 'lost'} {member[2]}"
        )
    if length := re.fullmatch(r"len\((.+)\) == (\d+)|not ([^ (]+)", guard):
        value = lookup(source := length[1] or length[3])
        new = str(len(value)) if type(value) in (list, tuple, dict, set) else None
        return about(Aspect.LENGTH, source, length[2] or "0", new)
    return about(
        Aspect.CONTENTS,
        first_variable(re.sub(r"^\w+Error on |.*failed on source ", "", guard)),
        guard=text,
    )


def _of_an_object(source: str, rest_of_guard: str, lookup: Lookup) -> Cause:
    value = lookup(source)
    was_callable = re.search(
        r"<(?:built-?in|function|bound|code)|'(?:builtin_)?function", rest_of_guard
    )
    if was_callable or isinstance(value, _CALLABLES):
        return about(Aspect.FUNCTION, source).knowing(
            is_made_anew="<locals>" in getattr(value, "__qualname__", "")
        )
    if isinstance(value, bool):
        return about(Aspect.VALUE, source, str(not value), str(value))
    return about(
        Aspect.TYPE if isinstance(value, type) else Aspect.OBJECT, source, None, show(value)
    )


def _of_a_type(source: str, old: str | None, lookup: Lookup) -> Cause:
    value = lookup(source)
    new = None if value is MISSING else "None" if value is None else type(value).__name__
    return about(Aspect.TYPE, source, old, new).knowing(is_made_anew=old is not None and old == new)


def _of_a_value(source: str, old: str, lookup: Lookup) -> Cause:
    now = lookup(source)
    # The same number in the other type, such as 2 and 2.0, is a change of type.
    if type(now) in (int, float) and (old == f"{now}.0" or f"{old}.0" == str(now)):
        return about(
            Aspect.TYPE, source, "float" if type(now) is int else "int", type(now).__name__
        )
    return about(
        Aspect.VALUE, source, old[:80], show(now), texts=(now,) * (type(now) in (str, bytes))
    )


def _classify(guard: str, lookup: Lookup) -> Cause:
    text, source = without_addresses(readable(guard)), first_variable(guard)
    if found := _TENSOR.fullmatch(guard):
        return _of_a_tensor(*found.groups())
    if guard.startswith(("BACKEND_MATCH", "___check_current_backend")):
        return Cause(Aspect.BACKEND)
    if guard.startswith("Unexpected recompilation"):
        return Cause(Aspect.OTHER)
    if guard.startswith("Duplicate tensors found") and (
        names := re.findall(r"""(?:\[|, )(["'])(.+?)\1(?=, |\]$)""", guard)
    ):
        return about(
            Aspect.ALIASING,
            names[-1][1],
            " and ".join(readable(n) for _, n in names[:-1]),
            "became",
        )
    found = re.fullmatch(r"([^ ]+) is ([^ ]+)", guard)
    if found and not re.fullmatch(f"None|{_LITERAL}", found[2]):
        return about(Aspect.ALIASING, found[2], readable(found[1]), "stopped being")
    if aspect := next((aspect for pattern, aspect in _PLAIN_GUARDS if pattern.search(guard)), None):
        return about(aspect, source, guard=text)
    if found := re.fullmatch(r"\S*os\.environ\S*\[b?('\w+')\] == (<\w+ of length \d+>)", text):
        cause = _of_a_value(guard.partition(" == ")[0], found[2], lookup)
        return cause._replace(aspect=Aspect.MODE, variable=f"os.environ[{found[1]}]", source="")
    if _GLOBAL.search(guard):
        changed = ", ".join(guard.partition("GLOBAL_STATE changed:")[2].split())
        return Cause(Aspect.MODE, changed or "global state", guard="" if changed else text)
    if found := re.match(r"expected type of '(.*?)' to be .*?found (?:<class ')?([\w.]+)", guard):
        return about(Aspect.TYPE, found[1], None, found[2])
    if found := re.match(r"Cache line invalidated because (.+?) got deallocated", guard):
        aspect = Aspect.FUNCTION if _FUNCTION_PARTS.search(found[1]) else Aspect.OBJECT
        return about(aspect, _FUNCTION_PARTS.sub("", found[1])).knowing(was_freed=True)
    is_about_sizes = re.search(
        r"\.(?:size|stride|storage_offset|numel)\(\)|\.shape\b|\.ndim\b", guard
    )
    is_of_a_function = source and _FUNCTION_PARTS.search(source) and not is_about_sizes
    if source and is_of_a_function and ("__code__" in source or " == " not in guard):
        return _of_an_object(_FUNCTION_PARTS.sub("", source), "<function", lookup)
    if found := re.match(r"___check_obj_id\((.+?), \d+\)(.*)", guard):
        if found[1].endswith(".__code__"):  # of a method, which is reached through its class (2.16)
            return _of_an_object(found[1].removesuffix(".__code__"), "<function", lookup)
        return _of_an_object(found[1], found[2], lookup)
    if found := re.match(
        r"___check_type_id\((.+?), \d+\)(?:, type=<\w+ '(?:.*\.)?(.+?)'>)?", guard
    ):
        return _of_a_type(found[1], found[2], lookup)
    if found := re.fullmatch(r"(.+) is (not )?None", guard):
        return _of_a_type(found[1], None if found[2] else "None", lookup)
    if is_about_sizes:
        return _of_sizes(guard, text, lookup)
    if _CONTAINER.search(guard):
        return _of_a_container(guard, text, lookup)
    if found := re.fullmatch(rf"""((?:[^ '"]|'[^']*'|"[^"]*")+) (?:==|is) ({_LITERAL})""", guard):
        return _of_a_value(found[1], found[2], lookup)
    if source and re.search(r" (?:==|!=|<=|>=|<|>) |isnan\(", guard):
        return about(Aspect.VALUE, source, guard=text).knowing(is_marked=True, use=Use.CONDITION)
    return Cause(Aspect.OTHER, guard=text)


def classify(reason: str, lookup: Lookup = lambda _: MISSING) -> Cause:
    """Any text gets a cause. Text that is not understood gives `OTHER`, and is kept."""
    parsed = parse_reason(reason)
    guard, texts = literals.hide_compared_values(parsed.guard)
    cause = _classify(guard[:2000], lookup)
    return cause._replace(place=parsed.place, entry=parsed.entry, texts=(*texts, *cause.texts))


def closest_cause(
    reasons: Sequence[str], failures: Mapping[str, Sequence[LeafFailure]], lookup: Lookup
) -> tuple[Cause, list[Cause]]:
    """The cause from the cache entry that came closest to matching, and those of the others."""

    def how_far(cause: Cause) -> tuple[int, ...]:
        failed = failures.get(cause.entry or "")
        if not failed:  # This is a log or a symbolic guard, or there was no time to look.
            return (failed is None, cause.kind != "shape", 1, age(cause.entry))
        return (False, *distance(failed), age(cause.entry))

    best, *others = sorted((classify(reason, lookup) for reason in reasons or [""]), key=how_far)
    return best, others
