"""Tries one setting after another, and keeps those that measurably help."""

from collections.abc import Callable
from typing import NamedTuple

from .._torch import settings
from .._torch.settings import Setting
from .measures import Trial

MOST_TRIALS = 17
_MOST_FOR_A_SETTING = 4  # its own, two repeats, and the eager one again
RunTrial = Callable[[str, list[Setting] | None], Trial]


class Outcome(NamedTuple):
    trials: list[tuple[Trial, str]]  # each with what became of it
    eager: Trial
    best: Trial
    is_comparable: bool  # the first two trials agree, so a change in results is a setting's doing


def _helps(trial: Trial, best: Trial) -> bool:
    """Counts are exact and times are not, so a count must have fallen too."""
    if best.error:  # then it helps if the job gets further
        return not trial.error or len(trial.times) > len(best.times)
    speed = trial.speed_against(best)
    runs_more_in_graphs = (
        trial.eager_frames < best.eager_frames or trial.graph_breaks < best.graph_breaks
    )
    if trial.error or not (trial.graphs < best.graphs or runs_more_in_graphs):
        return False
    if speed > 0:  # the compiles that it saves must be worth more, in a run of this length
        lost = sum(trial.times) - len(trial.times) * (best.step_seconds or 0.0)
        return trial.graphs < best.graphs and lost < best.compile_seconds - trial.compile_seconds
    return (
        speed < 0 or trial.graphs < best.graphs or trial.compile_seconds < best.compile_seconds / 2
    )


def _candidates(best: Trial, tried: set[frozenset[Setting]]) -> list[Setting] | None:
    """Each suggestion by itself, then all of them, as some only work together, and the limit last."""
    others = [setting for setting in best.suggested if setting.name != settings.LIMIT]
    limit = [setting for setting in best.suggested if setting.name == settings.LIMIT]
    for added in (*([setting] for setting in others), others, limit):
        if frozenset(settings.merged([*best.settings, *added])) not in tried:
            return added
    return None


def search(run: RunTrial) -> Outcome:
    best = first = run("as it is", [])
    eager = run("eager", None)
    trials, tried = [(first, ""), (eager, "")], {frozenset[Setting]()}
    is_comparable = first.has_results_of(eager) is not False
    while len(trials) + _MOST_FOR_A_SETTING <= MOST_TRIALS and (added := _candidates(best, tried)):
        chosen = settings.merged([*best.settings, *added])
        tried.add(frozenset(chosen))
        trial = run("+ " + ", ".join(name.rpartition(".")[2] for name, _ in added), chosen)
        reference = best
        if trial.graphs < best.graphs and not trial.error and not _helps(trial, best):
            # The machine may have become busy, so both sides are measured again.
            repeated = run(f"{best.name.removesuffix(', again')}, again", best.settings)
            trials += [(trial, "slower, which may be chance"), (repeated, "")]
            reference = best if repeated.error else repeated
            trial = run(f"{trial.name}, again", chosen)
        helps = _helps(trial, reference)
        if helps and is_comparable and trial.has_results_of(first) is False:
            trials.append((trial, "dropped, as its results differ"))
        elif helps:
            trials.append((trial, "kept"))
            if reference.speed_against(best):  # the eager time is then out of date too
                eager = run("eager, again", None)
                trials.append((eager, ""))
            best = trial
        else:
            trials.append((trial, "" if trial.error else "dropped, as it does not help"))
    return Outcome(trials, eager, best, is_comparable)
