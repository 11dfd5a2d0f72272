"""Why a function was compiled again, from the text of the guards that failed."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._torch import literals
from ..._torch.guard_text import (
    Place,
    first_variable,
    parse_reason,
    readable,
    without_addresses,
    without_literals,
)
from ..._torch.guard_tree import LeafFailure, age, distance
from ..._torch.tensor_guards import DEVICES

UNKNOWN: Any = object()
Lookup = Callable[[str], Any]  # a guard source's value now, or UNKNOWN

NO_REASON = "torch gave no reason"


class Cause(NamedTuple):
    """Why one cache entry did not match."""

    kind: str
    detail: str
    variable: str | None = None
    place: Place | None = None
    entry: str | None = None
    source: str = ""  # torch's own expression for the variable
    facts: frozenset[str] = frozenset()  # what `advice.TABLE` chooses a row by
    fields: Mapping[str, str] = types.MappingProxyType({})  # what a row's text is filled in with
    texts: tuple[literals.Text, ...] = ()  # those that `detail` only describes, in its order

    def knowing(self, facts: Iterable[str], **fields: str) -> Cause:
        return self._replace(facts=self.facts.union(facts), fields={**self.fields, **fields})

    def with_text(self) -> Cause:
        detail = self.detail
        for text in self.texts:
            detail = detail.replace(literals.describe(text), repr(text[:80]), 1)
        return self._replace(detail=detail)

    def without_text(self, is_name: Callable[[str], bool]) -> Cause:
        """Values are described already, but a dictionary's key can be the user's data too."""
        variable = self.variable and literals.hide_all_but_names(self.variable, is_name)
        fields = {
            name: text
            for name, text in self.fields.items()
            if name not in ("marks", "sources", "assignment") or variable == self.variable
        }
        detail = literals.hide_all_but_names(self.detail, is_name)
        return self._replace(detail=detail, variable=variable, fields=fields)

    def without_values(self) -> Cause:
        variable = self.variable and without_literals(self.variable)
        what = (
            "a guard failed" if self.kind == "other" else f"{self.kind.replace('_', ' ')} changed"
        )
        detail = f"{variable}: {what}" if variable else what
        return self._replace(detail=detail, variable=variable)


_TENSOR = re.compile(r"tensor '(?P<name>.*)' (?:Tensor )?(?P<what>[a-z_ ]+?) mismatch(?: at index (?P<index>\d+))?"
                     r"\.?(?: [Ee]xpected (?:device index to be )?(?P<old>.*?)"
                     r"(?:, actual (?P<new>.*?))?)?(?:\. .*)?")  # fmt: skip
_TENSOR_KINDS = {"size": "shape", "stride": "shape", "rank": "shape", "dtype": "dtype"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
           "c10::Half": "float16", "c10::BFloat16": "bfloat16",
           "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}  # fmt: skip
_GLOBAL = re.compile(
    r"GLOBAL_STATE|___check_global_state|CURRENT_DEVICE|torch_function_mode_stack|"
    r"top_saved_tensors_hooks|_functorch\.|forward_ad\._current_level|___get_current_stream|"
    r"autograd\.forward_ad|FUNCTORCH|torch\._C\.|_global_(?:forward|backward)_(?:pre_)?hooks|os\.environ|TORCH_FUNCTION"
)
_FUNCTION_PARTS = re.compile(r"\.__(?:code|func|closure|defaults|kwdefaults)__.*")
_SHAPE = re.compile(r"\.(?:size|stride|storage_offset|numel)\(\)|\.shape\b|\.ndim\b")
_CONTAINER = re.compile(
    r"\blen\(|___dict_(?:contains|version)|dict\.keys\(|\.keys\(\)|__contains__|\bhasattr\(|"
    r"___tuple_iterator_len|___key_to_id|^(?:Key|Index)Error on |^not [^ ]+$|^getattr failed|"
    r"___set_contains|___frozenset|failed on source|\bin [^ ]+$|^Incorrect (?:type|dict)|PyDict_Size"
)
_RARER_GUARDS = [
    (re.compile(pattern), kind, what)
    for pattern, kind, what in (
        (r"_dynamo_\w+_indices|_dynamo_shape_ids|_dynamo_unbacked", "shape", "has other dimensions marked as dynamic"),
        (r"___check_metadata|TENSOR_SUBCLASS_METADATA|__tensor_flatten__", "type", "has other subclass metadata"),
        (r"\._spec\b|\.placements\b|DTensorSpec", "type", "has another DTensor layout"),
        (r"\.raw_repr\(\)|DISPATCH_KEY_SET", "type", "has other dispatch keys"),
        (r"___normalize_(?:range|count)_iter|_ITERATOR_MATCH", "container", "is an iterator at another position"),
        (r"\(\) is not None$", "value", "refers to an object that was freed"),
    )
]  # fmt: skip
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.CodeType)


def _show(value: Any) -> str | None:
    """Only values whose repr is short, and runs none of the user's code."""
    if type(value) in (str, bytes):
        return literals.describe(value)
    if value is None or type(value) in (bool, int, float) or type(value).__name__ == "dtype":
        return repr(value)[:80] if not isinstance(value, int) or abs(value) < 1 << 256 else None
    return None


def change(subject: str, old: str | None, new: str | None) -> str:
    if old is not None and new is not None:
        return f"{subject} changed from {old} to {new}"
    if old is not None:
        return f"{subject} is no longer {old}"
    return f"{subject} changed" + ("" if new is None else f" to {new}")


def _tensor_cause(match: re.Match[str]) -> Cause:
    name, what, old, new = readable(match["name"]), match["what"], match["old"], match["new"]
    if what == "dispatch key set":
        return _dispatch_cause(name, old or "", new or "")
    if what == "requires_grad":
        was = (old or "").endswith(("1", "True"))
        return Cause(what, change(f"{name}.requires_grad", str(was), str(not was)), name)
    if what == "dtype":
        old, new = (_DTYPES.get(kind, kind and kind.removeprefix("c10::")) for kind in (old, new))
    subject = {
        "size": f"{name}.shape[{match['index']}]",
        "stride": f"{name}.stride({match['index']})",
        "rank": f"{name}.ndim",
    }.get(what, f"{name}.{what.split()[0]}")
    kind = "device" if "device" in what else _TENSOR_KINDS.get(what, "type")
    return Cause(kind, change(subject, old, new), name, source=match["name"])


def _dispatch_cause(name: str, old_text: str, new_text: str) -> Cause:
    old, new = (set(re.findall(r"\w+", text)) for text in (old_text, new_text))
    if old & DEVICES != new & DEVICES and old & DEVICES and new & DEVICES:
        devices = ("/".join(sorted(keys & DEVICES)).lower() for keys in (old, new))
        return Cause("device", change(f"{name}.device", *devices), name)
    changed = sorted(old ^ new)
    if changed and all(key.startswith(("Autocast", "Autograd", "ADInplace")) for key in changed):
        mode = "autocast" if changed[0].startswith("Autocast") else "inference mode"
        return Cause("global_state", f"{mode} changed for {name}", name)
    return Cause("type", f"{name} is another kind of tensor ({', '.join(changed)})", name)


def _identity_cause(source: str, was: str, lookup: Lookup) -> Cause:
    value, name = lookup(source), readable(source)
    if isinstance(value, _CALLABLES) or re.search(
        r"<(?:built-?in|function|bound|code)|'(?:builtin_)?function", was
    ):
        return _replaced(name, value)
    if value is UNKNOWN and re.fullmatch(r"torch\..*|F\.\w+|fn|func", name):
        return Cause("function_patched", f"{name} was replaced", name)
    if isinstance(value, type):
        return Cause("type", f"{name} is another class", name)
    shown = _show(value)
    if isinstance(value, bool):
        return Cause("value", change(name, str(not value), shown), name)
    return Cause("value", f"{name} is a different object" + (f" ({shown})" if shown else ""), name)


def _replaced(name: str, function: Any) -> Cause:
    """An attribute or a global can be patched earlier; an argument is the caller's to reuse."""
    is_made_anew = "<locals>" in getattr(function, "__qualname__", "") and "." not in name
    cause = Cause("function_patched", f"{name} was replaced", name)
    return cause.knowing({"recreated"} if is_made_anew else {"patched"} if "." in name else ())


def _aliasing_cause(guard: str) -> Cause | None:
    if guard.startswith("Duplicate tensors found"):
        sources = re.findall(r"""(?:\[|, )(?:"(.+?)"|'(.+?)')(?=, |\]$)""", guard)
        sources, how = [double or single for double, single in sources], "became"
    elif found := re.fullmatch(r"([^ ]+) is ([^ ]+)", guard):
        if found[2] == "None" or _is_literal(found[2]):
            return None
        sources, how = [found[1], found[2]], "stopped being"
    elif re.search(r"check_overlapping|check_no_aliasing|Duplicate tensor", guard):
        return Cause("aliasing", "which inputs share their memory has changed")
    else:
        return None
    if not sources:
        return Cause("aliasing", "two inputs became the same tensor")
    names = [readable(source) for source in sources]
    subject = " and ".join(names) if len(names) > 1 else f"{names[0]} and another input"
    return Cause("aliasing", f"{subject} {how} the same object", names[-1], source=sources[-1])


def _container_cause(guard: str, lookup: Lookup) -> Cause:
    member = re.fullmatch(r"(not )?___dict_contains\((.+?), (.+)\)", guard)
    if member:
        source = member[3].removesuffix(".__dict__")
        name, key = readable(source), member[2].strip("'\"")
        if source != member[3] and (
            key == "forward" or callable(lookup(f"{member[3]}[{member[2]}]"))
        ):
            return Cause(
                "function_patched", f"{name}.{key} was replaced on the instance", f"{name}.{key}"
            )
        detail = f"{name} {'gained' if member[1] else 'lost'} {member[2]}"
        return Cause("container", detail, name).knowing({"few cases"})
    length = re.fullmatch(r"len\((.+)\) == (\d+)|not ([^ (]+)", guard)
    if length:
        source = length[1] or length[3]
        value = lookup(source)
        new = str(len(value)) if type(value) in (list, tuple, dict, set) else None
        name = readable(source)
        return Cause("container", change(f"len({name})", length[2] or "0", new), name)
    text = without_addresses(readable(guard))
    variable = first_variable(re.sub(r"^\w+Error on |.*failed on source ", "", text))
    return Cause("container", f"the contents of {variable} changed: {text}", variable)


def _classify(guard: str, lookup: Lookup) -> Cause:
    text = without_addresses(readable(guard))
    if tensor := _TENSOR.fullmatch(guard):
        return _tensor_cause(tensor)
    if guard.startswith(("BACKEND_MATCH", "___check_current_backend")):
        return Cause("backend", "the backend given to torch.compile is another object")
    if guard.startswith("Unexpected recompilation"):
        return Cause("other", NO_REASON)
    if aliasing := _aliasing_cause(guard):
        return aliasing
    for pattern, kind, what in _RARER_GUARDS:
        if pattern.search(guard):
            name = first_variable(text)
            return Cause(kind, f"{name or 'an input'} {what}", name)
    if found := re.fullmatch(r"\S*os\.environ\S*\[b?('\w+')\] == (<\w+ of length \d+>)", text):
        name, now = f"os.environ[{found[1]}]", _show(lookup(guard.partition(" == ")[0]))
        return Cause("global_state", change(name, found[2], now), name)
    if _GLOBAL.search(guard):
        names = guard.partition("GLOBAL_STATE changed:")[2].split()
        return Cause(
            "global_state",
            f"{', '.join(names)} changed" if names else f"global state changed: {text}",
        )
    if found := re.match(r"expected type of '(.*?)' to be .*?found (?:<class ')?([\w.]+)", guard):
        name = readable(found[1])
        return Cause("type", change(f"type({name})", None, found[2]), name)
    if found := re.match(r"Cache line invalidated because (.+?) got deallocated", guard):
        name = readable(found[1])
        kind = "function_patched" if _FUNCTION_PARTS.search(name) else "value"
        name = _FUNCTION_PARTS.sub("", name)
        cause = Cause(kind, f"{name} was replaced, and the old one was freed", name)
        cause = cause._replace(source=found[1] if kind == "value" else "")
        return cause.knowing({"recreated", "freed"})
    variable = first_variable(text)
    if variable and _FUNCTION_PARTS.search(variable) and not _SHAPE.search(guard):
        name = _FUNCTION_PARTS.sub("", variable)
        part = "was replaced" if "__code__" in variable else "has another closure or default"
        if "__code__" in variable:
            source = _FUNCTION_PARTS.sub("", first_variable(guard) or "")
            return _replaced(name, lookup(source))
        if not re.fullmatch(r"[^ ]+ == .+", guard):
            return Cause("function_patched", f"{name} {part}", name)
    if found := re.match(r"___check_obj_id\((.+?), \d+\)(.*)", guard):
        return _identity_cause(found[1], found[2], lookup)
    if found := re.match(
        r"___check_type_id\((.+?), \d+\)(?:, type=<\w+ '(.+?)'>)?|(.+) is (not )?None$", guard
    ):
        source = found[1] or found[3]
        value, name = lookup(source), readable(source)
        old = "None" if found[3] and not found[4] else found[2] and found[2].rpartition(".")[2]
        new = None if value is UNKNOWN else "None" if value is None else type(value).__name__
        if old is not None and old == new:
            detail = f"the class of {name}, {new}, was defined again"
            return Cause("type", detail, name).knowing({"class defined again"}, name=old)
        facts = {"number"} if {old, new} == {"int", "float"} else set()
        facts |= {"few cases"} if {"None", "Tensor"} & {old, new} else set()
        facts |= {"first use"} if old == "None" else set()
        return Cause("type", change(f"type({name})", old, new), name).knowing(facts)
    if _SHAPE.search(guard):
        return _shape_cause(guard, text, variable, lookup)
    if _CONTAINER.search(guard):
        return _container_cause(guard, lookup)
    if found := re.fullmatch(r"""((?:[^ '"]|'[^']*'|"[^"]*")+) (?:==|is) (.+)""", guard):
        name = readable(found[1])
        if _is_literal(found[2]):
            old, now = found[2][:80], lookup(found[1])
            if type(now) in (int, float) and _differs_only_in_type(old, _show(now)):
                kinds = ("float", "int") if type(now) is int else ("int", "float")
                return Cause("type", change(f"type({name})", *kinds), name).knowing({"number"})
            cause = Cause("value", change(name, old, _show(now)), variable)
            return cause.knowing((), old=old)
    if variable and re.search(r" (?:==|!=|<=|>=|<|>) |isnan\(", guard):
        return Cause("value", f"{text} no longer holds", variable).knowing({"symbolic"})
    return Cause("other", text or NO_REASON)


def _differs_only_in_type(old: str, new: str | None) -> bool:
    return f"{old}.0" == new or old == f"{new}.0"


def _is_literal(text: str) -> bool:
    return bool(
        re.match(
            r"""[-\d(\[{]|<(?:str|bytes) of |frozenset\(|(?:True|False|inf|nan|torch\.\w+)$|device\(""",
            text,
        )
    )


def _shape_cause(guard: str, text: str, variable: str | None, lookup: Lookup) -> Cause:
    sizes = dict.fromkeys(re.findall(r"[A-Za-z_][\w.\[\]'\"]*\.size\(\)\[\d+\]", guard))
    now = [f"{readable(size)} is {value}" for size in sizes if type(value := lookup(size)) is int]
    detail = f"{text} no longer holds" + (f": {', '.join(now[:3])}" if now else "")
    facts = {"symbolic"}
    if re.fullmatch(r"2 <= [^ ]+|[^ ]+ (?:>= 2|!= [01]|> 1)", guard):
        facts.add("zero or one")
    elif re.fullmatch(r"[^ ]+\.size\(\)\[\d+\] == \d+", guard):
        facts.add("pinned")
    elif re.fullmatch(r"[^ ]+\.size\(\)\[\d+\] == [^ ]+\.size\(\)\[\d+\]", guard):
        facts.add("equal sizes")
    return Cause("shape", detail.replace(".size()[", ".shape["), variable).knowing(facts)


def about(cause: Cause, source: str) -> Cause:
    """Some texts name no variable, but the check that failed knows whose it is."""
    if source == "L" or cause.kind == "global_state":
        return cause
    name = cause.variable or readable(source)
    if cause.kind == "other":
        cause = cause._replace(detail=f"a guard on {name} failed: {cause.detail}")
    is_the_same = readable(source).startswith(name)
    return cause._replace(variable=name, source=source if is_the_same else cause.source)


def classify(reason: str, lookup: Lookup = lambda _: UNKNOWN) -> Cause:
    """Any text gets a cause. Text that is not understood gives `other`, and is kept."""
    parsed = parse_reason(reason)
    guard, texts = literals.hide_compared_values(parsed.guard)
    cause = _classify(guard[:2000], lookup)
    if len(literals.DESCRIPTION.findall(cause.detail)) > len(texts):
        now = lookup(guard.partition(" == ")[0])
        texts += [now] if type(now) in (str, bytes) else []
    if cause.kind == "value" and (cause.variable or "").endswith(".training"):
        cause = cause.knowing({"flag", "train or eval"})
    if cause.variable and not cause.source:
        source = first_variable(guard[:2000]) or ""
        cause = cause._replace(source=source if readable(source).startswith(cause.variable) else "")
    return cause._replace(
        detail=cause.detail[:400], place=parsed.place, entry=parsed.entry, texts=tuple(texts)
    )


def _distance(cause: Cause, failures: Sequence[LeafFailure] | None) -> tuple[int, ...]:
    if not failures:  # a log, a symbolic-shape guard, or no time left to look
        return (failures is None, cause.kind != "shape", 1, age(cause.entry))
    return (False, *distance(failures), age(cause.entry))


def closest_cause(
    reasons: Sequence[str],
    failures: Mapping[str, Sequence[LeafFailure]] | None = None,
    lookup: Lookup = lambda _: UNKNOWN,
) -> tuple[Cause, list[Cause]]:
    """The cause from the cache entry that came closest to matching, and those of the others."""
    known = failures or {}
    causes = [classify(reason, lookup) for reason in reasons or [""]]
    best, *others = sorted(causes, key=lambda cause: _distance(cause, known.get(cause.entry or "")))
    if best.place is None:
        # A tensor's failure names no line, but its guard does.
        own = (f for f in known.get(best.entry or "", ()) if readable(f.source) == best.variable)
        best = best._replace(
            place=next(filter(None, (parse_reason(f.text).place for f in own)), None)
        )
    return best, others
