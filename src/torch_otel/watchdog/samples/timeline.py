"""One thread's samples in order of time, and the form in which a run folder holds them."""

import bisect
import collections
from collections.abc import Iterable, Iterator

import msgspec

from ...core.stack_text import Frame
from .sites import Site
from .source_lines import Work

Profile = dict[Site, float]  # seconds
Interval = tuple[int, int]  # Unix nanoseconds
# A stack that lasts for more sampling intervals than this was surely seen again meanwhile.
_ONE_SAMPLE = 3


class _Stored(msgspec.Struct, array_like=True):
    """Each list refers to the one before it by index."""

    start: int
    names: list[str]
    frames: list[tuple[int, int, int]]
    sites: list[tuple[int, list[int], int, int, Work, list[int]]]
    samples: list[int]  # for each: its site or -1, the milliseconds since `start`, and the rate


class Timeline:
    """A site holds from its time until the next one's. Where the site is None, nothing was sampled."""

    def __init__(self) -> None:
        self.times: list[int] = []
        self.sites: list[Site | None] = []
        self.rates: list[int] = []  # the samples a second at each time
        self.has_lost_a_part = False  # one that `loads` could not read

    @property
    def end(self) -> int:
        return self.times[-1] if self.times else 0

    def add(self, time: int, site: Site | None, rate: int) -> None:
        self.rates.append(rate)
        self.times.append(max(time, self.end))
        self.sites.append(site)

    def forget_all_but(self, count: int) -> None:
        del self.times[:-count], self.sites[:-count], self.rates[:-count]

    def _within(self, intervals: Iterable[Interval]) -> Iterator[tuple[Site, float, int]]:
        """Each site with its seconds, and the rate at which it was sampled."""
        times = self.times
        for start, end in intervals:
            for index in range(max(0, bisect.bisect_left(times, start) - 1), len(times) - 1):
                taken, until = times[index], times[index + 1]
                site, rate = self.sites[index], self.rates[index]
                if taken >= end:
                    break
                if site and (until - taken) * rate > _ONE_SAMPLE * 1e9:
                    yield site, (min(until, end) - max(taken, start)) / 1e9, rate
                elif site and taken >= start:
                    # One sample tells only of the moment when it was taken.
                    yield site, (until - taken) / 1e9, rate

    def count(self, intervals: Iterable[Interval]) -> float:
        """About how many samples were taken."""
        return sum(seconds * rate for _, seconds, rate in self._within(intervals))

    def profile(self, intervals: Iterable[Interval]) -> Profile:
        """The sampled seconds by site. They need not add up to the intervals' length."""
        found: Profile = collections.defaultdict(float)
        for site, seconds, _ in self._within(intervals):
            found[site] += seconds
        return {site: seconds for site, seconds in found.items() if seconds > 0}

    def dumps(self, since: int) -> str:
        """The samples that were taken after a time."""
        first = bisect.bisect_right(self.times, since)
        names: dict[str, int] = {}
        frames: dict[Frame, int] = {}
        sites: dict[Site, int] = {}
        start, samples = self.times[first], list[int]()
        for at in range(first, len(self.times)):
            number = sites.setdefault(site, len(sites)) if (site := self.sites[at]) else -1
            samples += number, round((self.times[at] - start) / 1e6), self.rates[at]

        def name(text: str) -> int:
            return names.setdefault(text, len(names))

        stored_sites = [
            (
                name(activity),
                [frames.setdefault(f, len(frames)) for f in chain],
                name(call),
                name(deeper),
                work,
                [frames.setdefault(f, len(frames)) for f in uncompiled],
            )
            for activity, chain, call, deeper, work, uncompiled in sites
        ]
        stored_frames = [(name(file), line, name(function)) for file, line, function in frames]
        stored = _Stored(start, list(names), stored_frames, stored_sites, samples)
        return msgspec.json.encode(stored).decode()

    @classmethod
    def loads(cls, texts: Iterable[str]) -> "Timeline":
        """From any number of `dumps`, in any order. One that is damaged or repeated is left out."""
        timeline, parts = cls(), {}
        known: dict[Site, Site] = {}
        for text in texts:
            try:
                stored = msgspec.json.decode(text, type=_Stored)
                names = stored.names
                frames = [
                    Frame(names[file], line, names[name]) for file, line, name in stored.frames
                ]
                made = (
                    Site(
                        names[activity],
                        tuple(frames[i] for i in chain),
                        names[call],
                        names[deeper],
                        work,
                        tuple(frames[i] for i in uncompiled),
                    )
                    for activity, chain, call, deeper, work, uncompiled in stored.sites
                )
                sites = [*(known.setdefault(site, site) for site in made), None]
                parts[stored.start] = stored, [sites[index] for index in stored.samples[::3]]
            except (msgspec.DecodeError, IndexError):
                timeline.has_lost_a_part = True
        for start, (stored, sites) in sorted(parts.items()):
            for site, offset, rate in zip(
                sites, stored.samples[1::3], stored.samples[2::3], strict=False
            ):
                timeline.add(start + offset * 1_000_000, site, rate)
        return timeline
