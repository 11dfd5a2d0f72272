"""The report on what a device recorded. `./nox -s gpu` saves recordings to copy here."""

import json

import pytest

from support import recordings
from support.jobs import ROOT

RECORDED = sorted(file.parent for file in ROOT.glob("tests/recordings/*/*/verdicts.json"))


@pytest.mark.parametrize("folder", RECORDED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_recording_keeps_its_verdicts(jobs, folder):
    found = recordings.verdicts(jobs.findings(folder=folder / "runs.tar.xz"))
    assert found == json.loads((folder / "verdicts.json").read_text())
