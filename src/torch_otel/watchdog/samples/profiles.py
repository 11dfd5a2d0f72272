"""Arithmetic on profiles, which the courier and the report share."""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from ... import schema
from .sites import Site
from .timeline import Profile

K = TypeVar("K", bound=Hashable)
MODEL_PHASES = schema.PHASES[:-1]  # This leaves out `other`.


def total(profile: Profile) -> float:
    return sum(profile.values())


def scaled_to(profile: Profile, seconds: float) -> Profile:
    """The clock says how long something took, and the samples only how that is divided."""
    factor = seconds / total(profile) if profile else 0.0
    return {site: time * factor for site, time in profile.items()}


def only(profile: Profile, is_wanted: Callable[[Site], object]) -> Profile:
    return {site: time for site, time in profile.items() if is_wanted(site)}


def excess(profile: Profile, usual: Profile) -> Profile:
    return {
        site: time - usual.get(site, 0)
        for site, time in profile.items()
        if time > usual.get(site, 0)
    }


def summed(profile: Profile, key: Callable[[Site], K]) -> dict[K, float]:
    sums: dict[K, float] = collections.defaultdict(float)
    for site, time in profile.items():
        sums[key(site)] += time
    return dict(sums)


def by_activity(profile: Profile) -> dict[str, float]:
    return summed(profile, lambda site: site.activity)


def heaviest(profile: Profile) -> Site | None:
    """The commonest site of the innermost line of the user's that has the most time."""
    lines = summed(profile, lambda site: site.location)
    location = max(lines, key=lines.__getitem__, default=None)
    return max(
        only(profile, lambda site: site.location == location), key=profile.__getitem__, default=None
    )


def split_work(
    sampled: Mapping[str, float], in_steps: Mapping[str, float], on_device: Mapping[str, float]
) -> dict[str, float]:
    """Divides the `work` of some steps into phases.

    It is given their seconds by sampled activity, by category, and by `schema.DEVICE_PHASES`.
    """
    work = in_steps.get("work", 0.0)
    phases = (
        _by_device_times(sampled, on_device)
        if on_device.get("backward")
        else _by_samples(sampled, in_steps)
    )
    factor = min(1.0, work / (sum(phases.values()) or 1.0))
    phases = {name: seconds * factor for name, seconds in phases.items()}
    return phases | {"other": max(0.0, work - sum(phases.values()))}


def _by_device_times(
    sampled: Mapping[str, float], on_device: Mapping[str, float]
) -> dict[str, float]:
    """Where the stream may have been idle, it is in forward only for as long as the host was."""
    queued = on_device["queued_before_backward"]
    rest = on_device["before_backward"] - queued
    forward = queued + (min(rest, sampled.get("forward", 0.0)) if sampled else rest)
    return {"forward": forward, **{name: on_device[name] for name in ("backward", "optimizer")}}


def _by_samples(sampled: Mapping[str, float], in_steps: Mapping[str, float]) -> dict[str, float]:
    """A stack does not show that a phase waits for a peer or for a CPU, so those times are taken off."""
    work = in_steps.get("work", 0.0)
    phases = {name: sampled.get(name, 0.0) for name in MODEL_PHASES}
    waited = max(0.0, in_steps.get("collective", 0.0) - sampled.get("collective", 0.0))
    for name in ("backward", "forward"):
        taken = min(waited, phases[name])
        phases[name], waited = phases[name] - taken, waited - taken
    factor = work / (max(work + in_steps.get("cpu_contention", 0.0), sum(phases.values())) or 1.0)
    return {name: seconds * factor for name, seconds in phases.items()}
