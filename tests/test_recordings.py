"""The report on what a device recorded. `./nox -s gpu` saves recordings to copy here."""

import json

import pytest

from support import cluster, recordings
from support.devices import only_simulated
from support.jobs import ROOT

RECORDED = sorted(file.parent for file in ROOT.glob("tests/recordings/*/*/verdicts.json"))


@pytest.mark.parametrize("folder", RECORDED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_recording_keeps_its_verdicts(jobs, folder):
    found = recordings.verdicts(jobs.findings(folder=folder / "runs.tar.xz"))
    assert found == json.loads((folder / "verdicts.json").read_text())


@only_simulated
def test_a_saved_run_replays_with_the_verdicts_of_the_live_one(jobs, device):
    cluster.run(jobs, ranks=2, fault="slow_device", sync=0, steps=30)
    recordings.save(jobs, jobs.folder / "saved", "test[sim]", has_passed=True)
    folder = jobs.folder / "saved" / "test-sim"
    assert ["straggler", "1", "device"] in json.loads((folder / "verdicts.json").read_text())
    test_a_recording_keeps_its_verdicts(jobs, folder)
