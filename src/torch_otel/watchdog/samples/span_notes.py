"""What the samples add to a span: a slow step's line, and the parts of the start-up."""

from torch_otel_exporters.records import Attributes, SpanRecord

from ... import schema
from . import profiles
from .sites import Site
from .timeline import Timeline

_USUAL_FROM_NS = 20 * 10**9  # how far back a slow step's ordinary neighbours are looked for
_MOST_DOUBT = 0.1
_PART_OF_STARTUP = {
    "imports": "imports",
    "process_group": "process_group",
    "collective": "process_group",
    "weights": "weights",
    "input": "first_batch",
    "compile": "compile",
}


def may_have_a_line(step: Attributes, seconds: float) -> bool:
    """Any line may be running while the thread waits for a device, a lock or a CPU."""
    reason = step.get(schema.STEP_SLOW_REASON)
    delay = step.get(schema.TIME_IN["cpu_contention"], 0.0)
    return reason not in (None, "device", "compile_wait") and delay < 0.75 * seconds


def of_slow_step(span: SpanRecord, timeline: Timeline, has_device: bool) -> Attributes:
    seconds, typical = (span.end - span.start) / 1e9, span.attributes.get(schema.STEP_TYPICAL, 0.0)
    sampled = timeline.profile([(span.start, span.end)])
    if not sampled or seconds <= typical:
        return {}
    # The chance that every sample fell in the part of the step that is there in any step.
    count = max(1, int(timeline.count([(span.start, span.end)])))
    if (typical / seconds) ** count > _MOST_DOUBT:
        return {}
    usual = profiles.scaled_to(
        timeline.profile([(span.start - _USUAL_FROM_NS, span.start)]), typical
    )
    extra = profiles.excess(profiles.scaled_to(sampled, seconds), usual)
    site = profiles.heaviest(extra)
    if site is None or site.activity == "idle" or (has_device and site.may_wait_for_device):
        return {}
    if span.attributes[schema.STEP_SLOW_REASON] == "gc" and not site.collects_garbage:
        return {}  # a collection that starts by itself interrupts whatever line is running
    # A function's time may be spread over its lines. Then the line that calls it has most of it.
    for depth in range(len(site.frames), 0, -1):
        chain = site.frames[:depth]
        inside = sum(time for other, time in extra.items() if other.frames[:depth] == chain)
        if inside >= profiles.total(extra) / 2:
            call = {schema.STEP_CALL: site.call} if site.call and chain == site.frames else {}
            return {schema.STEP_LOCATION: f"{chain[-1].file}:{chain[-1].line}", **call}
    return {}


def _part_of_startup(site: Site) -> str:
    return _PART_OF_STARTUP.get(site.activity, "other")


def of_startup(span: SpanRecord, timeline: Timeline) -> Attributes:
    """The job has timed what came before `instrument()`, and the samples divide the rest."""
    parts = {name: span.attributes.get(key, 0.0) for name, key in schema.STARTUP_IN.items()}
    sampled = timeline.profile([(span.start, span.end)])
    left = max(0.0, (span.end - span.start) / 1e9 - sum(parts.values()))
    sampled = profiles.scaled_to(sampled, min(left, profiles.total(sampled)))
    by_part = profiles.summed(sampled, _part_of_startup)
    by_part["other"] = by_part.get("other", 0.0) + max(0.0, left - profiles.total(sampled))
    parts = {name: seconds + by_part.get(name, 0.0) for name, seconds in parts.items()}
    facts: Attributes = {schema.STARTUP_IN[name]: seconds for name, seconds in parts.items()}
    largest = max(parts, key=parts.__getitem__)
    within = profiles.only(sampled, lambda site: _part_of_startup(site) == largest)
    site = profiles.heaviest(within)
    if site and site.location and profiles.total(within) >= parts[largest] / 2:
        facts[schema.STARTUP_LOCATION] = site.location
    return facts
