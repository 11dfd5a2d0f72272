"""Stragglers in a job whose waits are not measured, from the time that cannot be a wait.

That is a rank's time in its DataLoader, and its sampled time in Python code of its own.
"""

import statistics
from collections.abc import Iterator

from ... import schema
from ...watchdog.samples import profiles
from ...watchdog.samples.timeline import Profile
from .. import input_waits, lines, words
from ..run import Process
from ..step_series import Piece, Series, blocks_of, mean_time_in, seconds_of, series_of, step_total
from .common import Finding

_LEAST_SECONDS, _LEAST_SHARE = 0.003, 0.1  # of a step, as in the alert TorchStraggler
_MOST_BLOCKS, _LEAST_STEPS_IN_A_BLOCK, _LEAST_SAMPLES = 8, 8, 40
_MOST_NAMED = 4


def _estimate(process: Process) -> float:
    """Seconds a step, from totals, so that only the samples of a few ranks need be read."""
    fetching = sum(step.times.input + step.before.input for step in process.steps.values())
    working = sum(total.value for _, total in process.totals_of(schema.HOST_WORK.name))
    steps = sum(1 + step.skipped for step in process.steps.values())
    return float(fetching / len(process.steps) + working / steps)


def stragglers_on_the_host(processes: list[Process]) -> Iterator[Finding]:
    ordered = sorted(processes, key=_estimate)
    usual = ordered[(len(ordered) - 1) // 2]
    slowest = ordered[(len(ordered) + 1) // 2 :][-_MOST_NAMED:]
    found = [f for process in slowest if (f := _straggler(series_of(process), series_of(usual)))]
    # When a quarter of the ranks are slow, no one of them is to blame.
    if len(found) == 1 or len(found) < min(_MOST_NAMED, len(ordered) / 4):
        yield from found


def _host_work(series: Series, pieces: list[Piece]) -> Profile:
    """For each step."""
    has_device = schema.ACCELERATOR in series.process.resource
    return profiles.only(series.profile_of_a_step(pieces), lambda s: s.is_host_work(has_device))


def _straggler(own: Series, peer: Series) -> Finding | None:
    if not (own.warm and peer.warm):
        return None
    step = seconds_of(own.warm) / step_total(own.warm)
    has_samples = min(series.sample_count(series.warm) for series in (own, peer)) >= _LEAST_SAMPLES

    def fetching(series: Series, pieces: list[Piece]) -> float:
        return mean_time_in(pieces, "input")

    def working(series: Series, pieces: list[Piece]) -> float:
        waited = mean_time_in(pieces, "cpu_contention") if series is own else 0.0
        return profiles.total(_host_work(series, pieces)) - waited if has_samples else 0.0

    # Over blocks of steps, so that one pause makes no straggler, and bursts of slow batches do.
    blocks = blocks_of(own.warm, _MOST_BLOCKS, _LEAST_STEPS_IN_A_BLOCK)
    leads = {}
    for reason, measure in (("input", fetching), ("work", working)):
        usual = measure(peer, peer.warm)
        leads[reason] = sorted(measure(own, block) - usual for block in blocks)
    reason = max(leads, key=lambda name: statistics.median(leads[name]))
    extra, least = statistics.median(leads[reason]), max(_LEAST_SECONDS, _LEAST_SHARE * step)
    if extra < least or leads[reason][len(blocks) // 4] < least / 2 or len(blocks) < 2:
        return None
    if reason == "input":
        site, what = input_waits.site_of(own, own.warm), "waits for its DataLoader"
    else:
        more = profiles.excess(_host_work(own, own.warm), _host_work(peer, peer.warm))
        site, what = profiles.heaviest(more), "works on the host"
    rank = own.process.rank
    message = f"Rank {rank} is a straggler: in a step of {words.duration(step)} it {what} for "
    message += f"{words.duration(extra)} longer than its peers"
    message += f", {lines.where(site)}. " if site else ". "
    message += "Their waits were not measured, so that is the most that it can have cost them."
    details = {
        "ratio": step / max(step - extra, least),
        "reason": reason,
        "host": own.process.resource.get(schema.HOST),
        **lines.details(site),
    }
    seconds = extra * step_total(own.warm)
    return Finding("straggler", message, seconds, rank, None, details, needs_floor=True)
