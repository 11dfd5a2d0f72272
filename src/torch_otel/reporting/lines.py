"""Which of the user's lines a stretch of time belongs to, and how a finding says so."""

from typing import Any, NamedTuple

from .. import schema
from ..core.stack_text import Frame
from ..watchdog.samples import profiles
from ..watchdog.samples.sites import Site
from ..watchdog.samples.source_lines import Work
from ..watchdog.samples.timeline import Profile
from .step_series import Series

_NEIGHBOURING_LINES = 3
_MOST_CALLERS = 2


class Cause(NamedTuple):
    """A statement of the loop, or a few neighbouring ones, with all that they call."""

    statements: frozenset[Frame]
    profile: Profile

    @property
    def seconds(self) -> float:
        return profiles.total(self.profile)

    @property
    def site(self) -> Site:
        site = profiles.heaviest(self.profile)
        assert site is not None
        return site

    def is_like(self, other: "Cause | None") -> bool:
        return other is not None and bool(self.statements & other.statements)


def is_own_work(site: Site) -> bool:
    """Neither the model's work on tensors, nor anything that has a category of its own."""
    if site.uncompiled:
        return False  # a graph break's finding has it
    if site.activity in profiles.MODEL_PHASES:
        return site.work < Work.UNKNOWN
    return site.activity in ("other", "imports", "weights", "process_group")


def may_be_blamed(series: Series, site: Site) -> bool:
    has_device = schema.ACCELERATOR in series.process.resource
    return (
        bool(site.frames)
        and site.activity != "idle"
        and not (has_device and site.may_wait_for_device)
    )


def causes_in(series: Series, profile: Profile) -> list[Cause]:
    """Costliest first. A site belongs to its outermost line that does not lead to the model."""
    by_statement: dict[Frame, Profile] = {}
    for site, seconds in profile.items():
        if may_be_blamed(series, site):
            own = (frame for frame in site.frames if frame[:2] not in series.loop.lines)
            by_statement.setdefault(next(own, site.frames[-1]), {})[site] = seconds
    causes: list[Cause] = []
    for statement in sorted(by_statement, key=lambda frame: -profiles.total(by_statement[frame])):
        own_profile = by_statement[statement]
        owner = _helper_class(series, own_profile)
        near = (
            at
            for at, cause in enumerate(causes)
            if _is_near(series, statement, cause)
            or (owner and owner == _helper_class(series, cause.profile))
        )
        if (index := next(near, None)) is None:
            causes.append(Cause(frozenset([statement]), own_profile))
        else:
            known = causes[index]
            causes[index] = Cause(known.statements | {statement}, known.profile | own_profile)
    return sorted(causes, key=lambda cause: -cause.seconds)


def _helper_class(series: Series, profile: Profile) -> tuple[str, str] | None:
    """The class that has most of the time, such as a replay buffer, unless it runs the loop."""
    file, _, function = max(profile, key=profile.__getitem__).frames[-1]
    owner = file, function.partition(".")[0]
    return owner if "." in function and owner not in series.loop.owners else None


def _is_near(series: Series, statement: Frame, cause: Cause) -> bool:
    """Lines with the model's work between them, or in them, do different things."""
    for other in cause.statements:
        first, last = sorted((statement.line, other.line))
        if other.file == statement.file and last - first <= _NEIGHBOURING_LINES:
            between = ((statement.file, line) for line in range(first, last + 1))
            if series.loop.lines.isdisjoint(between):
                return True
    return False


def main_cause(series: Series, profile: Profile, seconds: float) -> Cause | None:
    """The one that has at least half of these seconds."""
    return next(
        (cause for cause in causes_in(series, profile)[:1] if cause.seconds >= seconds / 2), None
    )


def _callers(site: Site) -> list[str]:
    return [f"{frame.file}:{frame.line}" for frame in reversed(site.frames[:-1])]


def where(site: Site) -> str:
    """Such as `at data.py:12, in load (json.loads), called from train.py:40`."""
    calls = ", down to ".join(filter(None, (site.call, site.deeper_call)))
    if not site.frames:
        return f"in {calls}"
    function = site.frames[-1].function
    text = f"at {site.location}" + ("" if function.startswith("<") else f", in {function}")
    text += f" ({calls})" if calls else ""
    return text + "".join(f", called from {place}" for place in _callers(site)[:_MOST_CALLERS])


def details(site: Site | None) -> dict[str, Any]:
    if site is None:
        return {"location": None}
    return {
        "location": site.location,
        "library_call": site.call or None,
        "called_from": _callers(site),
    }
