"""`torch-otel diff`: compare two runs, and exit with 1 if the second is worse."""

import argparse
import json

from ..reporting import diff, summary, text
from . import runs
from .common import complain


def main(arguments: argparse.Namespace) -> int:
    both = [runs.read(arguments, name) for name in (arguments.before, arguments.after)]
    for run in both:
        for warning in (*run.warnings, *summary.short_figures(run), *run.remarks):
            complain(warning)
    limits = diff.Thresholds(*(getattr(arguments, name) for name in diff.Thresholds._fields))
    (changes, shifts), keys = diff.compare(both[0], both[1], limits), diff.changed_keys(*both)
    verdict = diff.whether_compiling_pays(both[0], both[1], limits)
    if arguments.json:
        changed, rekeyed = [c._asdict() for c in changes], [k._asdict() for k in keys]
        in_steps = [shift._asdict() for shift in shifts]
        print(
            json.dumps(
                {
                    "changes": changed,
                    "in_a_step": in_steps,
                    "cache_keys": rekeyed,
                    "compiling": verdict,
                },
                indent=2,
            )
        )
    else:
        print(text.render_diff(changes, shifts, keys) + f"\n\n{verdict}" * bool(verdict))
    return int(any(change.is_regression for change in changes))
