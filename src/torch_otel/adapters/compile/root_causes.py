"""The root causes of a live recompile, from every guard that its closest entry fails.

Torch's text names one failed guard, which is often a symptom. Here each failure becomes a cause,
causes that follow from another are left out, and those with the same change are joined.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._torch import guard_text, tensor_guards
from ..._torch.circumstances import Circumstances, parameters_by_child
from ..._torch.frames import FrameInfo
from ..._torch.guard_text import Place
from ..._torch.guard_tree import MISSING, Diagnosis, LeafFailure
from ..._torch.tensor_guards import Difference
from . import causes
from .causes import UNKNOWN, Cause, change

# Of several causes, the first in this order is the one that the span and the report lead with.
_ORDER = ("shared_code", "function_patched", "value", "container", "type", "shape", "dtype")
_PER_INSTANCE = ("value", "type", "container", "function_patched")
# A default dtype, a default device or a precision would change what the earlier calls compute.
_SETTINGS_THAT_KEEP_RESULTS = ("torch.set_num_threads", "torch.use_deterministic_algorithms")
_CAPTURED = re.compile(r"(.+)\.__(?:closure__\[(\d+)\]\.cell_contents|defaults__\[(\d+)\])(.*)")
INDEX = re.compile(r"\[\d+\]")
_SUBJECTS = {"size": "{}.shape[{}]", "stride": "{}.stride({})", "type": "type({})"}
_TENSOR_KINDS = {
    "size": "shape",
    "stride": "shape",
    "ndim": "shape",
    "inference": "type",
    "keys": "type",
}


class Comparison:
    """A frame that is being compiled again, beside the earlier compile whose entry came closest."""

    def __init__(self, frame: FrameInfo, frames: Mapping[str, FrameInfo], run: Diagnosis) -> None:
        """`frames` are the earlier compiles, by id."""
        assert frame.circumstances is not None
        self._frame, self._run, self._now = frame, run, frame.circumstances
        self._frames = frames
        self._then: Circumstances | None = None
        self._modes: dict[str, tuple[str, str]] = {}

    def lookup(self, source: str) -> Any:
        value = self._run.value_of(source)
        return UNKNOWN if value is MISSING else value

    def root_causes(self, named: Cause, failures: Sequence[LeafFailure] | None) -> list[Cause]:
        """`named` is the cause in torch's own text, which alone knows of relations between inputs."""
        earlier = self._frames.get(named.entry or "")
        self._then = earlier.circumstances if earlier else None
        modes = self._then.modes if self._then else {}
        self._modes = {k: (modes[k], v) for k, v in self._now.modes.items() if modes.get(k, v) != v}
        if self._run.has_matching_entry:
            detail = "another thread compiled the same thing while this one waited"
            return [Cause("concurrent", detail)]
        if failures == [] and (named.kind == "backend" or named.detail == causes.NO_REASON):
            return [self._backend()]
        found = [*self._changed_modes()]
        for failure in failures or ():
            found += self._causes_of(failure)
        found = found or [self._refine(named, self._full_source(named))]
        found = _joined([cause for cause in found if not _follows(cause, found)] or found)
        return [cause._replace(entry=named.entry) for cause in sorted(found, key=_precedence)]

    def _backend(self) -> Cause:
        old, new = self._then.backend if self._then else None, self._now.backend
        if old and old != new:
            return Cause("backend", change("the backend", old, new), facts=frozenset({"options"}))
        detail = f"the backend given to torch.compile ({new}) is a new object; no input changed"
        return Cause("backend", detail, facts=frozenset({"recreated"}))

    def _changed_modes(self) -> Iterator[Cause]:
        for name, (old, new) in self._modes.items():
            facts = {"setting" if name in _SETTINGS_THAT_KEEP_RESULTS else "few cases"}
            if {old, new} == {"torch.no_grad", "torch.inference_mode"}:
                facts = {"gradless modes"}
            facts |= {"train or eval"} if name == "grad_mode" and "few cases" in facts else set()
            cause = Cause("global_state", change(name, old, new), name)
            yield cause.knowing(facts, setter=name, new=new)

    def _full_source(self, cause: Cause) -> str:
        """Torch's text leaves out the `L['...']` around a local's name."""
        root = re.match(r"(?![GL]\[)\w+", cause.source)
        return f"L[{root[0]!r}]{cause.source[root.end() :]}" if root else cause.source

    def _causes_of(self, failure: LeafFailure) -> Iterator[Cause]:
        value = self._run.value_of(failure.source)
        differences = [] if value is MISSING else tensor_guards.differences(failure.text, value)
        place = guard_text.parse_reason(failure.text).place
        for difference in differences:
            if not self._is_due_to_a_mode(difference):
                cause = _tensor_cause(failure.source, difference)
                cause = cause.knowing((), held_as=tensor_guards.expected_dtype(failure.text))
                yield self._refine(cause, failure.source, place)
        if not failure.text:  # an attribute or an item is gone
            name = guard_text.readable(failure.source)
            yield self._refine(Cause("container", f"{name} no longer exists", name), failure.source)
        elif not differences and not (failure.source == "L" and self._modes):
            cause = causes.classify(failure.text, self.lookup)
            if cause.kind != "other" or failure.source != "L":
                yield self._refine(
                    causes.about(cause, failure.source), cause.source or failure.source
                )

    def _is_due_to_a_mode(self, difference: Difference) -> bool:
        if difference.what in ("requires_grad", "inference") and "grad_mode" in self._modes:
            return True
        has_autocast = any("autocast" in name or "dtype" in name for name in self._modes)
        return (difference.what == "keys" and bool(self._modes)) or (
            difference.what == "dtype" and has_autocast
        )

    def _refine(self, cause: Cause, source: str, place: Place | None = None) -> Cause:
        """Add what only the live objects can tell, and name the variable as the user wrote it."""
        if not cause.variable or not source or source == "L":
            return cause
        value, written = self._run.value_of(source), guard_text.readable(source)
        cause = cause._replace(source=source, place=cause.place or place)
        dimension = int(cause.fields.get("dimension", 0))
        facts = tensor_guards.traits(value, dimension) | tensor_guards.settings_in_force(source)
        name, note = self._frame.users_name(written), ""
        if captured := self._captured(source):
            name, note = captured
        elif (
            source.startswith("L[")
            and source.split("'")[1] not in self._now.cells
            and not name.startswith("self")
        ):
            facts |= {"argument"} if self._frame.resumes_at is None else set()
        owner = next((key for key in self._now.owners if source.startswith(key)), None)
        if owner and source != owner:
            facts = facts - {"argument"} | {"attribute"}
        if owner and cause.kind in _PER_INSTANCE and self._is_another_instance(owner):
            cause = self._per_instance(cause, owner, source)
        if cause.kind in ("function_patched", "type", "value") and self._is_another_closure(source):
            cause = self._shared_code(cause, source)
        if cause.kind == "aliasing" and "tensor" not in facts:
            facts = set()
        if "parameter" in facts and cause.kind == "shape":
            is_another = bool(owner and self._is_another_instance(owner))
            note = " (a parameter of another instance)" if is_another else " (a parameter)"
            facts |= {"per instance"} if is_another else set()
        if cause.kind == "value" and re.search(r"param_groups\[\d+\]\['betas'\]", source):
            facts.add("betas")
        if type(value) in (int, float) and cause.kind == "value":
            facts |= {"number", "whole number"} if type(value) is int else {"number"}
            facts |= (
                {"learning rate"} if re.search(r"param_groups\[\d+\]\['lr'\]$", source) else set()
            )
            cause = cause.knowing((), new=repr(value))
        if "freed" in cause.facts and cause.kind == "value" and value is not MISSING:
            note = f" (an instance of {type(value).__name__})"
            cause = cause.knowing((), name=type(value).__name__)
        facts |= {"static"} if self._now.dynamic is False else set()
        if (
            cause.kind == "function_patched"
            and "argument" in facts
            and "." not in (cause.variable or "")
        ):
            facts.add("passed function")
        if type(value) in (str, bytes):
            facts.add("text")
        if "static address" in facts and cause.kind == "value":
            note = " (mark_static_address made torch guard on which tensor it is)"
        if type(value) is bool and cause.kind == "value":
            facts.add("flag")
        if type(value) in (bool, int, float):
            cause = cause.knowing((), assignment=f": `{name} = {value!r:.80}`")
        and_dynamic = "" if self._now.dynamic else ", and pass `dynamic=True` to torch.compile"
        fields = {"assignment": "", **cause.fields, "sources": source, "and_dynamic": and_dynamic}
        variable = cause.variable or ""
        renamed = name if variable == written else self._frame.users_name(variable)
        detail = cause.detail.replace(variable, renamed, 1) + note
        return cause._replace(detail=detail, variable=renamed).knowing(facts, **fields)

    def _captured(self, source: str) -> tuple[str, str] | None:
        """The name of a closure's cell or of a default, and a note that says whose it is."""
        found = _CAPTURED.fullmatch(source)
        function = self._run.value_of(found[1]) if found else None
        function = getattr(function, "__func__", function)
        if not found or not inspect.isfunction(function):
            return None
        code, rest = function.__code__, guard_text.readable(found[4])
        defaults = code.co_varnames[: code.co_argcount][-len(function.__defaults__ or ()) :]
        names, index = (code.co_freevars, int(found[2])) if found[2] else (defaults, int(found[3]))
        whose = "captured by" if found[2] else "a default of"
        return (names[index] + rest, f" ({whose} {code.co_name})") if index < len(names) else None

    def _is_another_instance(self, owner: str) -> bool:
        reference = self._then.owners.get(owner) if self._then else None
        return reference is not None and reference() is not self._now.owners[owner]()

    def _per_instance(self, cause: Cause, owner: str, source: str) -> Cause:
        instance = self._now.owners[owner]()
        detail = re.sub(
            " changed from (.*) to (.*)",
            rf" differs between instances of {type(instance).__name__}, which share one code object: \1, then \2",
            cause.detail.replace(
                " is a different object",
                f" is another object in each instance of {type(instance).__name__}",
            ),
        )
        sizes = {
            name: size
            for name, size in parameters_by_child(instance).items()
            if f"[{name!r}]" not in source and name.isidentifier()
        }
        part = {"part": f"self.{max(sizes, key=sizes.__getitem__)}"} if any(sizes.values()) else {}
        return cause._replace(detail=detail).knowing({"per instance"}, **part)

    def _is_another_closure(self, source: str) -> bool:
        """Whether this is a wrapper around another function than the entry's was."""
        name = source.split("'")[1] if source.startswith("L[") else ""
        is_wrapped = re.fullmatch(r"L\['\w+'\](\.__code__|\.__func__\.__code__)?", source)
        if not (is_wrapped and self._then and callable(self._run.value_of(f"L[{name!r}]"))):
            return False
        return self._then.cells.get(name) != self._now.cells.get(name)

    def _shared_code(self, cause: Cause, source: str) -> Cause:
        name, wrapper = source.split("'")[1], self._frame.code_name
        wrapped = self._run.value_of(f"L[{name!r}]")
        called = wrapped.__name__ if inspect.isroutine(wrapped) else type(wrapped).__name__
        detail = (
            f"different functions share the code of their wrapper, {wrapper}, and so its cache "
            f"and recompile limit: `{name}` is now {called}"
        )
        facts = () if self._frame.wrapper_is_torchs else {"decorator"}
        return Cause("shared_code", detail, name, cause.place, source=source).knowing(
            facts, wrapper=wrapper
        )


def _tensor_cause(source: str, difference: Difference) -> Cause:
    what, old, new, dimension = difference
    name, facts = guard_text.readable(source), {what}
    detail = change(_SUBJECTS.get(what, "{}." + what).format(name, dimension), old, new)
    if what == "inference":
        facts = {"inference tensor"}
        detail = f"{name} is {'now' if new == 'True' else 'no longer'} an inference tensor; the grad mode is the same"
    elif what == "keys":
        detail = f"{name} is another kind of tensor ({' '.join(filter(None, (old, new)))})"
    elif what == "size" and {old, new} & {"0", "1"}:
        facts = {"zero or one"}
    elif what == "type" and new in ("int", "float"):
        facts = {"overwritten"}
    elif what == "type" and {old, new} == {"Tensor", "AsyncCollectiveTensor"}:
        facts = {"pending collective", "few cases"}
    elif what == "type" and {old, new} == {"Tensor", "Parameter"}:
        facts = {"parameter or not", "few cases"}
    elif what in ("ndim", "device", "type"):
        facts.add("few cases")
    cause = Cause(_TENSOR_KINDS.get(what, what), detail, name)
    return cause.knowing(facts, old=old, new=new, dimension=str(dimension))


def _follows(cause: Cause, everything: list[Cause]) -> bool:
    for other in (other for other in everything if other is not cause):
        old, is_size = (
            other.fields.get("old"),
            other.kind == "shape" and "stride" not in other.facts,
        )
        # The entry is about another function's globals and closure, or another item of a list.
        if other.kind == "shared_code" or (
            other.kind == "function_patched"
            and cause.kind != other.kind
            and cause.source.startswith(other.source.removesuffix(".__code__") + ".")
        ):
            return True
        if (
            "whole number" in other.facts
            and f"[{old}]" in cause.source
            and f"[{old}]" not in other.source
        ):
            return True
        is_same_change = all(cause.fields.get(k) == other.fields.get(k) for k in ("old", "new"))
        if is_size and old and is_same_change and "whole number" in cause.facts:
            return True
    return False


def _joined(found: list[Cause]) -> list[Cause]:
    """One cause for sizes that changed alike, and one for an attribute that many layers have."""
    groups: dict[object, list[Cause]] = {}
    for cause in found:
        subject, _, how = cause.detail.partition(" changed ")
        is_tensors = cause.kind in ("shape", "dtype", "device", "requires_grad") and how
        last_name = INDEX.sub("", cause.variable or subject).rpartition(".")[2]
        groups.setdefault((cause.kind, how if is_tensors else last_name), []).append(cause)
    return [_join(group) for group in groups.values()]


def _join(group: list[Cause]) -> Cause:
    first, subjects = group[0], [cause.detail.partition(" changed ")[0] for cause in group]
    if "size" in first.facts:
        marks = (
            f"torch._dynamo.maybe_mark_dynamic({c.variable}, {c.fields['dimension']})"
            for c in group
        )
        sources = dict.fromkeys(cause.source for cause in group)
        is_typable = len(group) <= 4 and all("argument" in cause.facts for cause in group)
        first = first.knowing(
            (),
            sources=_patterns(list(sources)),
            **({"marks": "; ".join(marks)} if is_typable else {}),
        )
    if (
        len(group) == 1
        or " changed " not in first.detail
        or first.kind in ("value", "type", "container")
    ):
        return first
    named = f"{', '.join(subjects[:-1])} and {subjects[-1]}"
    named = named if len(group) <= 3 else f"{len(group)} of its inputs, such as {subjects[0]}"
    return first._replace(detail=first.detail.replace(subjects[0], named, 1))


def _patterns(sources: list[str]) -> str:
    """Entries for `dynamic_sources`. Many that differ only by an index become one expression."""
    if len(sources) <= 4:
        return ",".join(sources)
    escaped = (re.sub(r"\\\[\d+\\\]", r"\\[[0-9]+\\]", re.escape(source)) for source in sources)
    return ",".join(dict.fromkeys(escaped)).replace("\\", "\\\\")


def _precedence(cause: Cause) -> tuple[bool, bool, int]:
    rank = _ORDER.index(cause.kind) if cause.kind in _ORDER else len(_ORDER)
    is_routine = bool(cause.facts & {"flag", "few cases", "zero or one"})
    return "per instance" not in cause.facts, is_routine, rank
