"""Saves what a test's job wrote on a device, so that the report can be checked on it without one."""

import json
import re
import shutil
from pathlib import Path


def verdicts(findings):
    """Without their wording."""
    return sorted([f["kind"], str(f["rank"]), str(f.get("reason"))] for f in findings)


def save(jobs, folder, test, has_passed):
    """The copy has no sign of life, so the verdicts are taken from the copy."""
    target = Path(folder, re.sub(r"\W+", "-", test).strip("-"))
    shutil.copytree(jobs.runs, target / "runs", ignore=shutil.ignore_patterns(".*"))
    if has_passed:
        found = verdicts(jobs.findings(folder=target / "runs"))
        (target / "verdicts.json").write_text(json.dumps(found) + "\n")
    shutil.make_archive(target / "runs", "xztar", target / "runs")
    shutil.rmtree(target / "runs")
