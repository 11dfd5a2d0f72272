"""Why one cache entry did not match, as a record. The job and the report both use it."""

import enum
import re
from typing import NamedTuple

from ..._torch import literals
from ..._torch.guard_text import Place


class Aspect(enum.Enum):
    """What changed. Each value is the exported kind of cause, and how a sentence names the thing."""

    SIZE = "shape", "{variable}.shape[{dimension}]"
    STRIDE = "shape", "{variable}.stride({dimension})"
    RANK = "shape", "{variable}.ndim"
    SIZE_RELATION = "shape", "a relation between sizes"
    DTYPE = "dtype", "{variable}.dtype"
    DEVICE = "device", "{variable}.device"
    REQUIRES_GRAD = "requires_grad", "{variable}.requires_grad"
    INFERENCE = "type", "{variable}.is_inference()"
    TENSOR_KIND = "type", "the kind of tensor that {variable} is"
    TYPE = "type", "type({variable})"
    VALUE = "value", "{variable}"
    OBJECT = "value", "the object in {variable}"
    LENGTH = "container", "len({variable})"
    CONTENTS = "container", "the contents of {variable}"
    FUNCTION = "function_patched", "{variable}"
    MODE = "global_state", "{variable}"
    ALIASING = "aliasing", "which inputs share their memory"
    BACKEND = "backend", "the backend"
    SHARED_CODE = "shared_code", ""
    CONCURRENT = "concurrent", ""
    OTHER = "other", ""


class Role(enum.Enum):
    """Whose the variable is, which decides who can change it."""

    UNKNOWN = enum.auto()
    ARGUMENT = enum.auto()  # of a call that the user's own code makes
    LIBRARY_ARGUMENT = enum.auto()
    ATTRIBUTE = enum.auto()  # of a module, or a global or a captured variable
    PARAMETER = enum.auto()
    INSTANCE = enum.auto()  # an attribute that differs between instances which share their code
    STATE = enum.auto()  # the compiled function itself has written it
    OPTIMIZER = enum.auto()  # a setting in one of its groups


class Use(enum.Enum):
    """What the new graph does with the variable."""

    UNKNOWN = enum.auto()
    LOOP = enum.auto()  # it bounds one
    CONDITION = enum.auto()
    CONSTANT = enum.auto()  # the code needs it as one, as for an index into a list
    SYMBOLIC = enum.auto()  # it can be left open, though the code may branch on it
    FREE = enum.auto()  # a size that is left open, and on which nothing branches
    ARITHMETIC = enum.auto()  # a number that a tensor could stand for
    FACTOR = enum.auto()  # the same, passed as `alpha` or `value`
    WRITTEN = enum.auto()


class Evidence(NamedTuple):
    """What only a live job knows. A remedy's precondition is a test of these."""

    use: Use = Use.UNKNOWN
    type_name: str = ""  # of the value now
    is_left_unchanged: bool = False  # the function does not write to this tensor
    is_marked: bool = False  # as dynamic, by a mark or a setting
    was_freed: bool = False  # the earlier object no longer exists
    # The value is a function, class or backend that is defined in code which runs again.
    is_made_anew: bool = False
    records_gradients: bool = True
    dtype_argument: str | None = None  # see `precision.dtype_argument`
    keeps_results: bool = False  # as a float, or in the tensor that held it
    held_as: str = ""  # the dtype of the tensor that the entry expects
    is_zero_or_one: bool = False  # it is kept here once the sizes themselves are hidden
    operator: str = ""  # a custom one that needs this size as a constant


class Cause(NamedTuple):
    aspect: Aspect
    variable: str | None = None  # as the user would write it
    old: str | None = None
    new: str | None = None
    dimension: int = 0
    role: Role = Role.UNKNOWN
    source: str = ""  # torch's own expression for the variable
    owner: str = ""  # the class of its instance, or the function that captured or wraps it
    guard: str = ""  # torch's text, where the fields do not tell it all
    place: Place | None = None
    entry: str | None = None
    alike: tuple["Cause", ...] = ()  # other tensors that changed in the same way, or other layers
    evidence: Evidence = Evidence()
    texts: tuple[literals.Text, ...] = ()  # those that the fields only describe, in their order

    @property
    def kind(self) -> str:
        return self.aspect.value[0]

    @property
    def path(self) -> tuple[str, ...]:
        return path_of(self.variable or "")

    @property
    def is_zero_or_one(self) -> bool:
        """Whether a size went to or from one of these, which torch always compiles apart."""
        is_unknown = bool(self.guard) and self.new is None
        return self.evidence.is_zero_or_one or is_unknown or bool({self.old, self.new} & {"0", "1"})

    def knowing(self, **evidence: object) -> "Cause":
        return self._replace(evidence=self.evidence._replace(**evidence))  # type: ignore[arg-type]


_STEP = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[^\]]*)\]|\.?[^.\[]+""")


def path_of(variable: str) -> tuple[str, ...]:
    """`self.layers[3].keys` is `self`, `.layers`, `[3]` and `.keys`."""
    return tuple(_STEP.findall(variable))


def is_an_index(step: str) -> bool:
    return step[1:-1].isdecimal() and step.startswith("[")


def family_of(variable: str) -> tuple[str, ...]:
    """The same for one attribute of every layer."""
    return tuple("[]" if is_an_index(step) else step for step in path_of(variable))
