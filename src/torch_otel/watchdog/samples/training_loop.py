"""Which of the user's lines make up the loop, as its samples show it."""

from . import profiles
from .sites import Site
from .source_lines import Work
from .timeline import Profile


class TrainingLoop:
    """A loss that is written by hand calls no module, so only its place shows that it is forward."""

    def __init__(self, profile: Profile) -> None:
        # The lines that lead to the model's own work.
        self.lines: set[tuple[str, int]] = set()
        self._phases: dict[tuple[str, str], dict[int, str]] = {}  # by function, and then by line
        # A line that leads to several phases counts as the last of them.
        for site in sorted(profile, key=lambda site: site.activity != "forward"):
            is_models = site.activity in profiles.MODEL_PHASES and site.work >= Work.UNKNOWN
            for file, line, function in site.frames if is_models else ():
                self.lines.add((file, line))
                self._phases.setdefault((file, function), {})[line] = site.activity
        self.owners = {(file, function.partition(".")[0]) for file, function in self._phases}
        activities = {site.activity for site in profile}
        self.trains = "backward" in activities
        self._has_no_modules = self.trains and "forward" not in activities

    def phase_of(self, site: Site) -> str:
        if site.activity != "other" or site.work < Work.UNKNOWN:
            return site.activity
        if self._has_no_modules:
            return "forward"
        # The innermost function that the loop passes through decides, by the latest line before.
        for file, line, function in reversed(site.frames):
            if phases := self._phases.get((file, function)):
                latest = max((known for known in phases if known <= line), default=0)
                goes_on = self.trains or latest == line
                return "forward" if goes_on and phases.get(latest) == "forward" else "other"
        return "other"

    def by_phase(self, profile: Profile) -> dict[str, float]:
        return profiles.summed(profile, self.phase_of)
