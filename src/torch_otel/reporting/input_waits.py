"""Why a job waits for its DataLoader, and what to do about it."""

import bisect
from collections.abc import Sequence

from .. import schema
from ..watchdog.samples import profiles
from ..watchdog.samples.sites import Site
from ..watchdog.samples.timeline import Profile
from . import words
from .step_series import Piece, Series, seconds_of, step_total

KEEP_WORKERS = (
    "Keep the workers from one epoch to the next: `DataLoader(..., persistent_workers=True)`."
)
ADD_WORKERS = (
    "Prepare batches in {more}worker processes: `DataLoader(..., num_workers={count}, persistent_workers=True)`. "
    "{cpus} An IterableDataset must divide its rows among them, or each gives them all. "
    "If every epoch works out the same values, compute them once, before training."
)


def worker_count(series: Series) -> int:
    return max((start.workers for start in series.process.worker_starts), default=0)


def starts_workers(series: Series, pieces: Sequence[Piece]) -> list[Piece]:
    """The steps that took the first batch from new workers."""
    starts = sorted(start.time for start in series.process.worker_starts)
    return [
        piece
        for piece in pieces
        if piece.is_listed and bisect.bisect(starts, piece.start) < bisect.bisect(starts, piece.end)
    ]


def _preparing(series: Series, pieces: Sequence[Piece], of_worker: bool) -> Profile:
    """For each step."""
    sampled = series.sampled(pieces, of_worker)
    each = seconds_of(pieces) / (step_total(pieces) or 1)
    return profiles.only(profiles.scaled_to(sampled, each), lambda site: site.activity == "input")


def _where_it_parts(site: Site, usual: Profile) -> Site:
    """If the usual preparation runs for another caller, as when batches are skipped, that is the line."""
    # A sample from the edge of a slow step may count for its neighbour, so a rare line is not usual.
    common = profiles.only(usual, lambda other: usual[other] >= 0.2 * profiles.total(usual))
    known = {frame for other in common for frame in other.frames}
    frames = site.frames
    while frames and frames[-1] in known:
        frames = frames[:-1]
    return (
        site._replace(frames=frames, call="", deeper_call="")
        if frames and frames != site.frames
        else site
    )


def site_of(series: Series, pieces: Sequence[Piece], usual: Sequence[Piece] = ()) -> Site | None:
    """Where the batches of these steps were prepared, beyond what the usual steps have.

    If that is not the user's code, the line is the one that waits for the batch.
    """
    in_job, in_worker = (
        profiles.heaviest(
            profiles.excess(_preparing(series, pieces, side), _preparing(series, usual, side))
        )
        for side in (False, True)
    )
    if not in_worker:
        return in_job and _where_it_parts(in_job, _preparing(series, usual, False))
    return in_worker if in_worker.frames or not in_job else in_worker._replace(frames=in_job.frames)


def more_workers(series: Series) -> str:
    """Samples cannot tell whether a worker computes or waits, so the user is told when that matters."""
    present, cpus = worker_count(series), series.process.resource.get(schema.CPUS)
    count = max(4, 2 * present)
    about_cpus = "That needs a free CPU for each."
    if cpus and cpus <= count:
        about_cpus = (
            f"This process has only {words.count(cpus, 'CPU')}, so that many help only if they wait "
            "for a disk or the network. If they compute, give the job a CPU for each first."
        )
    return ADD_WORKERS.format(more="more " if present else "", count=count, cpus=about_cpus)
