"""What to do about a cause, by its aspect and its role. No remedy drops a guard or changes a result.

A remedy is data, so that the report can join those of a whole run, and `tune` can try the settings.
Where no precondition holds, there is no remedy.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ... import schema
from ..._torch import settings
from ..._torch.settings import Setting
from ...user_code import is_users_file
from .cause import Aspect, Cause, Role, Use

# Each sentence, and what stands between its subjects if it has several.
_SENTENCES = {
    "mark": ("Run `{}` on the input before each call, the first included.", "; "),
    "setting": ("Before the first call, in the thread that calls, run `{}`.", "; "),
    "normalise": ("In every call, pass {}.", ", and "),
    "tensor": ("Keep the number in a tensor: {}.", "; "),
    "create_once": (
        "Create {} once, outside the code that runs again, and reuse that object.",
        " and ",
    ),
    "set_first": ("Before the first compiled call, {}.", ", and "),
    "move_outside": (
        "Torch makes a graph for each {}. "
        "Do that outside the compiled function, and pass only tensors in and out.",
        ", and for each ",
    ),
    "compile_body": (
        "The loop at {} is unrolled, so each length is a new graph. "
        "Compile the loop's body as a function of its own, and leave the loop uncompiled.",
        " and at ",
    ),
    "compile_whole": (
        "Each instance of {} gets a graph of its own. Compile the module that holds them, in place of each one.",
        " and of ",
    ),
    "change_definition": ("{}.", ". "),
    "warm_up": (
        "Each case of {} needs a graph of its own. "
        "Call the function once with each during warm-up, so that it does not compile later.",
        " and of ",
    ),
}
_FEW_CASES = (
    Aspect.RANK,
    Aspect.DTYPE,
    Aspect.REQUIRES_GRAD,
    Aspect.ALIASING,
    Aspect.TYPE,
    Aspect.MODE,
    Aspect.CONTENTS,
)
# A default dtype, a default device or a precision would change what the earlier calls compute.
_MODES_THAT_KEEP_RESULTS = ("torch.set_num_threads", "torch.use_deterministic_algorithms")
_MOST_MARKS = 4
_COPIES = {
    Aspect.STRIDE: "{0}.clone(memory_format=torch.contiguous_format)",
    Aspect.INFERENCE: "{0}.clone()",
}
_CONVERSIONS: dict[frozenset[str | None], str] = {
    frozenset({"int", "float"}): "float({0})",
    frozenset({"Tensor", "Parameter"}): "{0}.view_as({0})",
    frozenset({"Tensor", "AsyncCollectiveTensor"}): "getattr({0}, 'wait', lambda: {0})()",
}

UNDER_A_MODE = (
    "Under the mode, call the uncompiled function, and keep the compiled one for the other calls."
)
WITHOUT_TENSORS = "Give it a tensor in its first call."
UNDER_A_PROFILER = "Call it once before the profiler starts."


class Remedy(NamedTuple):
    name: str  # a key of the sentences above
    subject: str = ""
    setting: Setting | None = None  # which has the same effect


def as_attributes(remedy: Remedy | None) -> dict[str, str | None]:
    name, subject, setting = remedy or (None, None, None)
    of_setting = dict(zip((schema.SETTING, schema.SETTING_VALUE), setting or (), strict=False))
    return {schema.REMEDY: name, schema.REMEDY_SUBJECT: subject or None, **of_setting}


def from_attributes(fields: Mapping[str, Any]) -> Remedy | None:
    name, value = fields.get(schema.SETTING), fields.get(schema.SETTING_VALUE)
    setting = Setting(name, value) if name and value else None
    kind = fields.get(schema.REMEDY)
    return Remedy(kind, fields.get(schema.REMEDY_SUBJECT, ""), setting) if kind else None


def by_setting(setting: Setting | None) -> Remedy | None:
    return Remedy("setting", "", setting) if setting and settings.exists(setting.name) else None


def raised_limit(limit: int) -> Remedy:
    return Remedy("setting", "", Setting(settings.LIMIT, str(limit)))


def say(remedies: Iterable[Remedy]) -> str | None:
    """One sentence for each kind of remedy among these."""
    found = [remedy for remedy in remedies if remedy.name in _SENTENCES]
    subjects: dict[str, list[str]] = {}
    for name, subject, _ in sorted(found, key=lambda remedy: list(_SENTENCES).index(remedy.name)):
        subjects.setdefault(name, []).extend(subject.split("; ") if name == "mark" else [subject])
    if "setting" in subjects:
        subjects["setting"] = settings.code(
            r.setting for r in found if r.name == "setting" and r.setting
        )
    texts = (
        _SENTENCES[name][0].format(_SENTENCES[name][1].join(dict.fromkeys(each)))
        for name, each in subjects.items()
    )
    return " ".join(texts) or None


def _own_line(cause: Cause) -> str | None:
    place = cause.place
    return f"{place.file}:{place.line}" if place and is_users_file(place.file) else None


def _at_its_line(cause: Cause) -> Remedy | None:
    """A line in a library cannot be changed."""
    if not (line := _own_line(cause)):
        return None
    if cause.evidence.use is Use.LOOP:
        return Remedy("compile_body", line)
    subject = f"{'length' if cause.kind in ('container', 'shape') else 'value'} of `{cause.variable}` that {line} uses"
    if (dtype := cause.evidence.dtype_argument) is not None and "float" in dtype:
        subject += f" (a number that comes of it can be passed as `torch.tensor(number{dtype})`)"
    return Remedy("move_outside", subject)


def _for_a_size(cause: Cause) -> Remedy | None:
    evidence, every = cause.evidence, (cause, *cause.alike)
    if evidence.operator:
        text = f"An `int` in the schema of `{evidence.operator}` makes this size a constant. "
        text += "Declare that argument as `SymInt`"
        return Remedy("change_definition", text)
    if evidence.use in (Use.LOOP, Use.CONSTANT):
        return _at_its_line(cause)
    if cause.is_zero_or_one and evidence.use is not Use.FREE:
        size = f"{cause.variable}.shape[{cause.dimension}]"
        return Remedy("warm_up", f"`{size}` (1, and more than 1)")
    name, mark = settings.DYNAMIC, "maybe_mark_dynamic"
    if cause.is_zero_or_one:
        name, mark = settings.UNBACKED, "decorators.mark_unbacked"
    elif evidence.is_marked:
        return None
    setting = settings.listing(name, [(each.source, each.dimension) for each in every])
    if len(every) > _MOST_MARKS or not all(c.role is Role.ARGUMENT and c.source for c in every):
        return by_setting(setting)
    marks = (f"torch._dynamo.{mark}({each.variable}, {each.dimension})" for each in every)
    return Remedy("mark", "; ".join(marks), setting)


def _normalised(cause: Cause) -> str | None:
    """An expression in `{0}` that gives every call the same kind of input."""
    evidence, change = cause.evidence, {cause.old, cause.new}
    if cause.aspect is Aspect.ALIASING:
        return (
            "{0}.view_as({0})" if (evidence.type_name, cause.new) == ("Tensor", "became") else None
        )
    if cause.aspect is Aspect.REQUIRES_GRAD:
        return None if evidence.records_gradients else "{0}.detach()"
    if cause.aspect is Aspect.TYPE:
        is_exact = change != {"int", "float"} or evidence.keeps_results
        return _CONVERSIONS.get(frozenset(change)) if is_exact else None
    return _COPIES.get(cause.aspect) if evidence.is_left_unchanged else None


def _for_a_number(cause: Cause) -> Remedy | None:
    evidence, name = cause.evidence, cause.variable
    if cause.role is Role.OPTIMIZER and "['lr']" in cause.path:
        code = "lr=torch.tensor(lr, dtype=torch.float64)"
        return Remedy(
            "tensor", f"make the optimizer with `{code}`, which schedulers update in place"
        )
    if cause.role is Role.OPTIMIZER:
        code = "group['betas'] = tuple(torch.as_tensor(beta, dtype=torch.float64) for beta in group['betas'])"
        text = f"before each optimizer step, for each group in its param_groups, run `{code}`"
        return Remedy("tensor", text)
    can_be_symbolic = evidence.use not in (Use.UNKNOWN, Use.LOOP, Use.CONSTANT)
    if evidence.type_name == "int" and can_be_symbolic and not evidence.is_marked:
        sources = [(each.source, None) for each in (cause, *cause.alike)]
        return by_setting(settings.listing(settings.DYNAMIC, sources))
    is_the_users = cause.source and cause.new and (cause.role is Role.ARGUMENT or _own_line(cause))
    is_arithmetic = evidence.use in (Use.ARITHMETIC, Use.FACTOR)
    if not (is_the_users and is_arithmetic) or evidence.dtype_argument is None:
        return None
    text = f"give `{name}` the value `torch.tensor({cause.new}{evidence.dtype_argument})` "
    text += f"where it now gets {cause.new}, and likewise for its other values"
    if evidence.use is Use.FACTOR:
        text += ", and multiply the operand by it in place of passing it as a factor"
    return Remedy("tensor", text)


def _for_a_mode(cause: Cause) -> Remedy | None:
    if {cause.old, cause.new} == {"torch.no_grad", "torch.inference_mode"}:
        text = "Use `torch.no_grad()` for all of these calls, in place of torch.inference_mode"
        return Remedy("change_definition", text)
    if cause.variable in _MODES_THAT_KEEP_RESULTS and cause.new:
        return Remedy("set_first", f"run `{cause.variable}({cause.new})`, and leave it so")
    return None


def _for_an_object(cause: Cause) -> Remedy | None:
    """A backend, a function, a class or an instance that is not the same one as before."""
    evidence, name = cause.evidence, cause.variable
    if cause.aspect is Aspect.SHARED_CODE:
        text = f"Put torch.compile inside the decorator that makes `{cause.owner}`, directly on each function"
        return Remedy("change_definition", text) if cause.role is Role.ARGUMENT else None
    if cause.aspect is Aspect.BACKEND and not evidence.is_made_anew:
        text = "Give every torch.compile call of this function the same backend and options"
        return Remedy("change_definition", text)
    if cause.aspect is Aspect.FUNCTION and cause.role in (Role.ATTRIBUTE, Role.UNKNOWN):
        text = f"set `{name}` once and leave it so, if the earlier calls may use the new one too"
        return Remedy("set_first", text)
    subjects = {
        Aspect.BACKEND: "the backend",
        Aspect.TYPE: f"the class `{evidence.type_name}`",
        Aspect.OBJECT: evidence.type_name and f"the `{evidence.type_name}`",  # whatever its name
    }
    is_new = evidence.is_made_anew or evidence.was_freed
    return Remedy("create_once", subjects.get(cause.aspect) or f"`{name}`") if is_new else None


def _specific_remedy(cause: Cause) -> Remedy | None:
    aspect, role, evidence, name = cause.aspect, cause.role, cause.evidence, cause.variable
    if aspect is Aspect.CONCURRENT:
        text = "make this call once on one thread, before the other threads start"
        return Remedy("set_first", text)
    if aspect is Aspect.SIZE_RELATION and evidence.use is Use.FREE:
        return by_setting(Setting(settings.DUCK_SIZING, "False"))
    is_a_counter = aspect is Aspect.VALUE and evidence.type_name == "int"
    if role is Role.STATE and not is_a_counter and evidence.use is not Use.WRITTEN:
        text = f"do the set-up that gives `{name}` its later value, which the function now does in its first call"
        return Remedy("set_first", text)
    if role is Role.ARGUMENT and cause.source and (form := _normalised(cause)):
        names = [each.variable for each in (cause, *cause.alike)[:_MOST_MARKS]]
        return Remedy("normalise", ", and ".join(f"`{form.format(n)}` as `{n}`" for n in names))
    if cause.old == "Tensor" and evidence.keeps_results and role is not Role.ARGUMENT:
        text = f"leave the one that `{name}` has, and update it in place with `{name}.fill_(value)`"
        return Remedy("tensor", text) if cause.source else None
    if aspect is Aspect.MODE:
        return _for_a_mode(cause)
    if aspect is Aspect.VALUE and evidence.type_name in ("int", "float"):
        return _for_a_number(cause)
    return _for_an_object(cause) if role is not Role.INSTANCE else None


def _has_few_cases(cause: Cause) -> bool:
    """Whether it is a choice among a few, each of which really needs a graph of its own."""
    aspect, use = cause.aspect, cause.evidence.use
    is_a_choice = cause.evidence.type_name == "bool" or use is Use.CONDITION
    is_an_argument = cause.role in (Role.ARGUMENT, Role.LIBRARY_ARGUMENT)
    is_a_callback = aspect is Aspect.FUNCTION and is_an_argument
    return use is not Use.WRITTEN and (aspect in _FEW_CASES or is_a_choice or is_a_callback)


def remedy_for(cause: Cause) -> Remedy | None:
    if cause.aspect is Aspect.SIZE and cause.variable:
        return _for_a_size(cause)
    if found := _specific_remedy(cause):
        return found
    if cause.role is Role.INSTANCE:
        return Remedy("compile_whole", f"`{cause.owner}`")
    if _has_few_cases(cause) and cause.variable:
        return Remedy("warm_up", f"`{cause.variable}`")
    return _at_its_line(cause) if cause.kind in ("value", "container") else None


def at_the_limit(remedies: Iterable[Remedy], limit: int) -> list[Remedy]:
    """A warm-up would only meet the limit sooner, so graphs that are needed must be allowed."""
    return [raised_limit(2 * limit) if remedy.name == "warm_up" else remedy for remedy in remedies]
