"""A cause as a sentence, and without what may not be exported."""

from collections.abc import Callable

from ..._torch import literals
from ..._torch.guard_text import readable, without_literals
from .cause import Aspect, Cause, Role, Use

NO_REASON = "torch gave no reason"


def _mapped(cause: Cause, change: Callable[[str], str]) -> Cause:
    """A variable that had to be changed cannot be typed, so it loses its source too."""
    variable, guard, old, new = (
        text and change(text) for text in (cause.variable, cause.guard, cause.old, cause.new)
    )
    # A captured variable's name is short, but its source has each key on the way to its function.
    path = readable(cause.source) if cause.owner else cause.variable or ""
    source = cause.source * (variable == cause.variable and change(path) == path)
    alike = tuple(_mapped(other, change) for other in cause.alike)
    return cause._replace(
        variable=variable, guard=guard or "", old=old, new=new, source=source, alike=alike
    )


def with_text(cause: Cause) -> Cause:
    left = list(cause.texts)

    def reveal(text: str) -> str:
        while left and literals.describe(left[0]) in text:
            text = text.replace(literals.describe(left[0]), repr(left.pop(0)[:80]), 1)
        return text

    return _mapped(cause, reveal)


def without_text(cause: Cause, is_name: Callable[[str], bool]) -> Cause:
    """Values are described already, but a dictionary's key can be the user's data too."""
    is_torchs_own = (
        cause.aspect in (Aspect.MODE, Aspect.BACKEND) and not cause.source and not cause.guard
    )
    if is_torchs_own:
        return cause
    return _mapped(cause, lambda text: literals.hide_all_but_names(text, is_name))


def without_values(cause: Cause) -> Cause:
    alike = tuple(map(without_values, cause.alike))
    cause = cause.knowing(is_zero_or_one=cause.is_zero_or_one)
    return _mapped(cause, without_literals)._replace(guard="", old=None, new=None, alike=alike)


def _subject(cause: Cause) -> str:
    return str(cause.aspect.value[1]).format(
        variable=cause.variable or "an input", dimension=cause.dimension
    )


def _change(cause: Cause) -> str:
    subjects, old, new = [_subject(each) for each in (cause, *cause.alike)], cause.old, cause.new
    subject = subjects[0]
    if len(subjects) > 3:
        subject = f"{len(subjects)} of its inputs, such as {subject},"
    elif len(subjects) > 1:
        subject = f"{', '.join(subjects[:-1])} and {subjects[-1]}"
    if cause.role is Role.INSTANCE:
        values = f": {old}, then {new}" if old and new else ""
        return f"{subjects[0]} differs between instances of {cause.owner}, which share one code object{values}"
    if old is not None and new is None:
        return f"{subject} is no longer {old}"
    return (
        f"{subject} changed" + f" from {old}" * (old is not None) + f" to {new}" * (new is not None)
    )


def _sentence(cause: Cause) -> str:
    aspect, name, guard, evidence = cause.aspect, cause.variable, cause.guard, cause.evidence
    if aspect is Aspect.CONCURRENT:
        return "another thread compiled the same thing while this one waited"
    if aspect is Aspect.SHARED_CODE:
        text = f"different functions share the code of their wrapper, {cause.owner}, "
        text += "and so its cache and recompile limit"
        return text + f": `{name}` is now {cause.new}" * bool(cause.new)
    if aspect is Aspect.BACKEND and cause.old is None:
        which = f" ({cause.new})" * bool(cause.new)
        return f"the backend given to torch.compile{which} is a new object; no input changed"
    if aspect is Aspect.ALIASING and cause.new:
        return f"{cause.old or 'another input'} and {name} {cause.new} the same object"
    if aspect is Aspect.OTHER:
        return (
            f"a guard on {name} failed" + f": {guard}" * bool(guard) if name else guard or NO_REASON
        )
    if aspect in (Aspect.FUNCTION, Aspect.OBJECT) and cause.role is not Role.INSTANCE:
        freed = f", and the old {evidence.type_name or 'one'} was freed" * evidence.was_freed
        return f"{name} was replaced" + " on the instance" * (cause.new == "instance") + freed
    if aspect is Aspect.TYPE and evidence.is_made_anew:
        return f"the class of {name}, {evidence.type_name}, was defined again"
    if guard and aspect in (Aspect.SIZE, Aspect.SIZE_RELATION, Aspect.VALUE):
        now = f"{_subject(cause)} is {cause.new}" if aspect is Aspect.SIZE else cause.new
        return f"{guard} no longer holds" + f": {now}" * bool(cause.new)
    return _change(cause) + f": {guard}" * bool(guard)


def describe(cause: Cause) -> str:
    needs_a_constant = cause.evidence.use in (Use.CONSTANT, Use.LOOP)
    notes = {
        "a parameter": cause.role is Role.PARAMETER and cause.kind == "shape",
        f"captured by {cause.owner}": cause.role is Role.ATTRIBUTE and cause.owner,
        "the function sets it": cause.role is Role.STATE and cause.evidence.use is not Use.WRITTEN,
        "the code needs it as a constant": cause.kind == "shape" and needs_a_constant,
    }
    return _sentence(cause)[:400] + "".join(f" ({note})" for note, holds in notes.items() if holds)
