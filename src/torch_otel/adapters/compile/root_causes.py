"""The root causes of a live recompile, from every guard that its closest entry fails.

Torch's text names one failed guard, which is often a symptom. Here each failure becomes a cause
with its role, those that follow from another are left out, and those that are alike are joined.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence

from ..._torch import guard_text, tensor_guards
from ..._torch.circumstances import Circumstances
from ..._torch.frames import FrameInfo
from ..._torch.guard_tree import MISSING, Diagnosis, LeafFailure
from ..._torch.tensor_guards import Difference
from .cause import Aspect, Cause, Role, family_of
from .guard_causes import about, classify

# Of several causes, the first in this order is the one that the span and the report lead with.
_ORDER = ("shared_code", "function_patched", "value", "container", "type", "shape", "dtype")
_OF_PYTHON_OBJECTS = ("value", "type", "container", "function_patched")
_CAPTURED = re.compile(r"(.+)\.__(?:closure__\[(\d+)\]\.cell_contents|defaults__\[(\d+)\])(.*)")
_OPTIMIZER_SETTING = re.compile(r"(.+)\.param_groups\[\d+\]\['(?:lr|betas)'\]")


class Comparison:
    """A frame that is being compiled again, beside the earlier compile whose entry came closest."""

    def __init__(self, frame: FrameInfo, frames: Mapping[str, FrameInfo], run: Diagnosis) -> None:
        """`frames` are the earlier compiles, by id."""
        assert frame.circumstances is not None
        self._frame, self._frames, self._now = frame, frames, frame.circumstances
        self._run, self.lookup = run, run.value_of
        self.earlier: FrameInfo | None = None
        self._then: Circumstances | None = None
        self._modes: dict[str, tuple[str, str]] = {}

    def root_causes(self, named: Cause, failures: Sequence[LeafFailure] | None) -> list[Cause]:
        """`named` is the cause in torch's own text, which alone knows of relations between inputs."""
        self.earlier = self._frames.get(named.entry or "")
        self._then = self.earlier.circumstances if self.earlier else None
        modes = self._then.modes if self._then else {}
        self._modes = {k: (modes[k], v) for k, v in self._now.modes.items() if modes.get(k, v) != v}
        if self._run.has_matching_entry:
            return [Cause(Aspect.CONCURRENT)]
        if failures == [] and named.aspect in (Aspect.BACKEND, Aspect.OTHER) and not named.guard:
            old, new = self._then.backend if self._then else None, self._now.backend
            backend = Cause(Aspect.BACKEND, None, None if old == new else old, new)
            return [backend.knowing(is_made_anew=old == new)]
        found = [Cause(Aspect.MODE, name, *change) for name, change in self._modes.items()]
        found += (cause for failure in failures or () for cause in self._causes_of(failure))
        found = found or [
            self._in_this_frame(named._replace(source=guard_text.full_source(named.source)))
        ]
        found = _joined([cause for cause in found if not _follows(cause, found)] or found)
        return [cause._replace(entry=named.entry) for cause in sorted(found, key=_precedence)]

    def _causes_of(self, failure: LeafFailure) -> Iterator[Cause]:
        source, value = failure.source, self.lookup(failure.source)
        differences = [] if value is MISSING else tensor_guards.differences(failure.text, value)
        for found in differences:
            if not self._is_due_to_a_mode(found):
                cause = about(
                    Aspect[found.aspect], source, found.old, found.new, dimension=found.dimension
                )
                yield self._in_this_frame(
                    cause.knowing(held_as=tensor_guards.expected_dtype(failure.text))
                )
        if not failure.text:
            yield self._in_this_frame(about(Aspect.CONTENTS, source, guard="it no longer exists"))
        elif not differences and not (source == "L" and self._modes):
            cause = classify(failure.text, self.lookup)
            if source != "L" and cause.aspect is not Aspect.MODE and not cause.variable:
                cause = cause._replace(variable=guard_text.readable(source), source=source)
            if cause.aspect is not Aspect.OTHER or source != "L":
                yield self._in_this_frame(cause)

    def _is_due_to_a_mode(self, difference: Difference) -> bool:
        return {
            "REQUIRES_GRAD": "grad_mode" in self._modes,
            "INFERENCE": "grad_mode" in self._modes,
            "TENSOR_KIND": bool(self._modes),
            "DTYPE": any("autocast" in name or "dtype" in name for name in self._modes),
        }.get(difference.aspect, False)

    def _in_this_frame(self, cause: Cause) -> Cause:
        """Add what only the live objects can tell, and name the variable as the user wrote it."""
        if not cause.variable or not cause.source:
            return cause
        value = self.lookup(cause.source)
        if self._is_another_closure(cause):
            called = value.__name__ if inspect.isroutine(value) else type(value).__name__
            role = Role.UNKNOWN if self._frame.wrapper_is_torchs else Role.ARGUMENT
            return cause._replace(
                aspect=Aspect.SHARED_CODE, new=called, owner=self._frame.code_name, role=role
            )
        name, captor = self._captured(cause.source) or (self._frame.users_name(cause.variable), "")
        role, owner = self._role(cause, value, name)
        traits = tensor_guards.traits(value, cause.source, cause.dimension)
        cause = cause._replace(
            variable=name, role=Role.ATTRIBUTE if captor else role, owner=captor or owner
        )
        return cause.knowing(
            type_name="" if value is MISSING else type(value).__name__,
            is_marked=traits.is_marked or cause.evidence.is_marked,
            records_gradients=traits.records_gradients,
        )

    def _role(self, cause: Cause, value: object, name: str) -> tuple[Role, str]:
        """The variable's role and, if it differs between instances, the name of their class."""
        source, variable = cause.source, cause.variable or ""
        setting = _OPTIMIZER_SETTING.match(source)
        if setting and tensor_guards.is_optimizer(self.lookup(setting[1])):
            return Role.OPTIMIZER, ""
        owner = next((key for key in self._now.owners if source.startswith(key)), None)
        earlier = self._then.owners.get(owner) if self._then and owner else None
        is_another = owner and earlier and earlier() is not self._now.owners[owner]()
        is_new = cause.evidence.is_made_anew or cause.evidence.was_freed
        if owner and is_another and cause.kind in _OF_PYTHON_OBJECTS and not is_new:
            return Role.INSTANCE, type(self._now.owners[owner]()).__name__
        is_a_librarys = source.startswith("L[") and not (owner or self._now.is_users_call)
        if (
            self.earlier
            and guard_text.readable(source) in self.earlier.written
            and not is_a_librarys
        ):
            return Role.STATE, ""
        if tensor_guards.is_parameter(value) and cause.kind == "shape":
            return Role.PARAMETER, ""
        is_local = source.startswith("L[") and source.split("'")[1] not in self._now.cells
        if (
            not is_local
            or (owner and owner != source)
            or variable == "self"
            or name.startswith("self.")
        ):
            return Role.ATTRIBUTE, ""
        is_passed_by_user = (
            self._frame.is_outermost and self._now.is_users_call and self._frame.resumes_at is None
        )
        return Role.ARGUMENT if is_passed_by_user else Role.LIBRARY_ARGUMENT, ""

    def _captured(self, source: str) -> tuple[str, str] | None:
        """The name of a closure's cell or of a default, and that of its function."""
        found = _CAPTURED.fullmatch(source)
        function = self.lookup(found[1]) if found else None
        function = getattr(function, "__func__", function)
        if not found or not inspect.isfunction(function):
            return None
        code, rest = function.__code__, guard_text.readable(found[4])
        defaults = code.co_varnames[: code.co_argcount][-len(function.__defaults__ or ()) :]
        names, index = (code.co_freevars, int(found[2])) if found[2] else (defaults, int(found[3]))
        return (names[index] + rest, code.co_name) if index < len(names) else None

    def _is_another_closure(self, cause: Cause) -> bool:
        """Whether this is a wrapper around another function than the entry's was."""
        cell = re.fullmatch(r"L\['(\w+)'\]", cause.source)
        if not (
            cell
            and self._then
            and cause.kind in _OF_PYTHON_OBJECTS
            and callable(self.lookup(cause.source))
        ):
            return False
        return self._then.cells.get(cell[1]) != self._now.cells.get(cell[1])


def _follows(cause: Cause, everything: list[Cause]) -> bool:
    for other in (other for other in everything if other is not cause):
        # The entry is about another function's globals and closure.
        is_inside = (
            other.aspect is Aspect.FUNCTION
            and cause.aspect is not Aspect.FUNCTION
            and cause.source.startswith(f"{other.source}.")
        )
        is_that_size = (
            other.aspect is Aspect.SIZE
            and cause.aspect is Aspect.VALUE
            and (cause.old, cause.new) == (other.old, other.new)
        )
        if other.aspect is Aspect.SHARED_CODE or is_inside or is_that_size:
            return True
    return False


def _joined(found: list[Cause]) -> list[Cause]:
    """One cause for tensors that changed alike, and one for an attribute that many layers have."""
    groups: dict[object, list[Cause]] = {}
    for cause in found:
        is_of_tensors = cause.kind in ("shape", "dtype", "device", "requires_grad") and cause.old
        key = (cause.old, cause.new) if is_of_tensors else family_of(cause.variable or "")
        groups.setdefault((cause.aspect, key), []).append(cause)
    return [first._replace(alike=tuple(others)) for first, *others in groups.values()]


def _precedence(cause: Cause) -> tuple[bool, bool, int]:
    """A flag or a mode needs only a graph for each case, so other causes matter more."""
    is_routine = cause.evidence.type_name == "bool" or cause.aspect in (Aspect.MODE, Aspect.RANK)
    return cause.role is not Role.INSTANCE, is_routine, (*_ORDER, cause.kind).index(cause.kind)
