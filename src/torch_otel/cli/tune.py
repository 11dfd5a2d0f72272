"""`torch-otel tune`: run a command several times, and print the settings that help it."""

import argparse
import itertools
import json
import shlex
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._torch.settings import Setting
from ..reporting import payback, words
from ..reporting.findings.common import Finding
from ..safety import printable
from ..tuning import search, trials
from ..tuning.measures import Trial
from ..tuning.search import Outcome
from .common import CommandError, complain

_HEADINGS = ("trial", "graphs", "breaks", "compile time", "{} time", "results", "")


def _results(trial: Trial, outcome: Outcome) -> str:
    first = outcome.trials[0][0]
    is_same = trial.has_results_of(first) if trial is not first else None
    return {True: "same", False: "differ", None: "not compared"}[is_same]


def _payback_verdict(outcome: Outcome) -> tuple[str, int | None]:
    best, eager = outcome.best, outcome.eager
    if not best.graphs:
        return "Nothing was compiled.", None
    if best.step_seconds is None or eager.step_seconds is None or best.unit != eager.unit:
        return "Too few steps or calls ran without compiling to tell whether compiling pays.", None
    figures, sign = (eager.step_seconds, best.step_seconds), best.speed_against(eager)
    steps = payback.steps_to_pay(*figures, best.compile_seconds) if sign < 0 else None
    return payback.sentence(*figures, sign, best.compile_seconds, best.unit), steps


def _comparison(outcome: Outcome) -> str:
    first = outcome.trials[0][0]
    if not outcome.is_comparable:
        return (
            "Results could not be compared, because the first trial's differ from the eager one's. "
            "Random numbers, as in dropout, do that. Check the results yourself."
        )
    if not any(first.results):
        return "Results could not be compared, because no compiled call returned a tensor."
    calls = words.count(len(first.results), "compiled call")
    return f"Results are compared with the first trial's, by the shapes and sums of what {calls} returned."


def _as_data(outcome: Outcome) -> dict[str, Any]:
    verdict, steps = _payback_verdict(outcome)
    return {
        "setup": trials.setup_code(outcome.best.settings),
        "trials": [
            {
                "name": trial.name,
                "setup": trials.setup_code(trial.settings),
                "graphs": trial.graphs,
                "graph_breaks": trial.graph_breaks,
                "compile_seconds": trial.compile_seconds,
                "step_seconds": trial.step_seconds,
                "unit": trial.unit,
                "results": _results(trial, outcome),
                "kept": fate == "kept",
                "error": trial.error,
            }
            for trial, fate in outcome.trials
        ],
        "verdict": verdict,
        "steps_to_pay": steps,
        "comparison": _comparison(outcome),
        "remaining": [
            {"kind": f.kind, "message": f.message, "fix": _fix_by_hand(f)}
            for f in outcome.best.findings
        ],
    }


def _fix_by_hand(finding: Finding) -> str | None:
    """The finding's fix, unless that is a setting, which a trial has tried already."""
    return None if finding.details.get("settings") else finding.fix


def _table(outcome: Outcome) -> list[str]:
    rows = [[heading.format(outcome.best.unit) for heading in _HEADINGS]]
    for trial, fate in outcome.trials:
        compiling, step = (
            words.duration(t) if t else "-" for t in (trial.compile_seconds, trial.step_seconds)
        )
        results = _results(trial, outcome).replace("not compared", "-")
        fate = ", ".join(filter(None, (fate, trial.error and f"failed ({trial.error})")))
        rows.append(
            [trial.name, str(trial.graphs), str(trial.graph_breaks), compiling, step, results, fate]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), fate]).rstrip()
        for name, *cells, fate in rows
    ]


def _as_text(outcome: Outcome) -> list[str]:
    data = _as_data(outcome)
    lines = [*_table(outcome), "", data["verdict"], data["comparison"], ""]
    if data["setup"]:
        advice = "Paste" if data["steps_to_pay"] else "If you go on compiling, paste"
        lines += [
            f"{advice} this at the top of your program:",
            "",
            *(f"    {line}" for line in data["setup"].splitlines()),
        ]
    else:
        lines.append("No setting helps.")
    lines += ["", "What is left:"] * bool(data["remaining"])
    for finding in data["remaining"]:
        lines += [f"  {finding['message']}", *[f"    Fix: {finding['fix']}"] * bool(finding["fix"])]
    return lines


def main(arguments: argparse.Namespace) -> int:
    command = arguments.job[1:] if arguments.job[:1] == ["--"] else arguments.job
    if not command:
        raise CommandError("usage: torch-otel tune [--json] [--steps N] COMMAND...")
    complain(
        f"this runs `{shlex.join(command)}` several times, {search.MOST_TRIALS} at most. "
        "Whatever it writes, it writes each time. Press Ctrl-C to stop."
    )
    for stop in (signal.SIGTERM, signal.SIGHUP):  # a trial is in a session of its own
        if signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    numbers = itertools.count(1)
    with tempfile.TemporaryDirectory(
        prefix="torch-otel-tune-", ignore_cleanup_errors=True
    ) as folder:

        def run(name: str, chosen: list[Setting] | None) -> Trial:
            complain(f"trial {(number := next(numbers))}: {name}")
            trial = trials.run(command, Path(folder, str(number)), name, chosen, arguments.steps)
            if number == 1 and not (trial.graphs or trial.results or trial.findings):
                raise CommandError(
                    f"the command failed before it compiled anything ({trial.error})"
                    if trial.error
                    else "the command called nothing that was given to torch.compile"
                )
            return trial

        outcome = search.search(run)
    if arguments.json:
        print(json.dumps(_as_data(outcome), indent=2))
    else:
        print("\n".join(map(printable, _as_text(outcome))))
    return int(bool(outcome.best.error))
