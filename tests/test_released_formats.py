"""A run folder and a spool that an earlier release wrote still open whole."""

import json
import shutil

import pytest

from support import spans
from support.jobs import ROOT

RELEASED = ROOT / "tests" / "released"
SPAN_COUNTS = {"093fda3": 91, "4f5fa85": 92, "70b483e": 92}
LOG_COUNTS = {"093fda3": 1, "4f5fa85": 2, "70b483e": 2}  # of the records about the step that hung


@pytest.fixture(params=SPAN_COUNTS)
def copy(jobs, request):
    """`send` deletes a spool's files, so no command gets the originals."""
    return shutil.copytree(RELEASED / request.param, jobs.folder / request.param)


def test_the_report_has_the_counts_and_findings_of_the_job(jobs, copy):
    report = jobs.report(copy / "runs")
    assert [report[key] for key in ("run_id", "ranks", "steps", "compiles")] == [
        "released",
        1,
        6,
        4,
    ]
    counts = ("compiles", "recompiles", "graph_breaks", "calls", "eager_calls")
    assert {f["name"]: [f[key] for key in counts] for f in report["functions"]} == {
        "scale": [2, 1, 0, 5, 0],
        "branch": [2, 0, 1, 10, 0],
    }
    findings = {finding["kind"]: finding for finding in report["findings"]}
    assert findings.keys() == {"interrupted", "recompiles", "graph_breaks"}
    assert findings["interrupted"]["step"] == 5
    assert "x.shape[0] changed from 16 to 13" in findings["recompiles"]["message"]
    assert (findings["graph_breaks"]["file"], findings["graph_breaks"]["line"]) == ("job.py", 30)


def test_the_report_keeps_every_key_and_figure_that_the_release_printed(jobs, copy):
    then = json.loads((copy / "report.json").read_text())
    now = jobs.report(copy / "runs")
    assert now.keys() >= then.keys()
    for key in ("compile_seconds", "compile_phases", "profile", "gpu_seconds"):
        assert now[key] == pytest.approx(then[key]), key
    assert now["stack_samples"] == then.get("stack_samples", 0)
    for part, identifier in (("functions", "name"), ("findings", "kind")):
        entries = {entry[identifier]: entry for entry in now[part]}
        for old in then[part]:
            new = entries[old[identifier]]
            assert new.keys() >= old.keys()
            for key in old.keys() - {"message", "fix"}:  # their wording may change
                assert new[key] == pytest.approx(old[key]), key


def test_diff_reads_it(jobs, copy):
    result = json.loads(jobs.cli("diff", copy / "runs", copy / "runs", "--json").stdout)
    changes = {(c["function"], c["measure"]): c for c in result["changes"]}
    for key, count in {
        ("scale", "recompiles"): 1,
        ("scale", "guards"): 6,
        ("branch", "graph breaks"): 1,
    }.items():
        assert (changes[key]["before"], changes[key]["after"]) == (count, count)
    assert not any(change["is_regression"] for change in changes.values())
    assert result["cache_keys"] == []


@pytest.mark.parametrize("folder", ["runs", "spool"])
def test_send_delivers_every_span_metric_and_log_record(jobs, receiver, copy, folder):
    output = jobs.cli("send", copy / folder, env=receiver.env).stdout
    assert f"Sent {SPAN_COUNTS[copy.name]} spans" in output

    def by_id(found):
        return {
            s.id: (s.name, s.trace, s.parent, s.start, s.end, s.attributes, s.events, s.error)
            for s in found
        }

    assert len(receiver.spans) == SPAN_COUNTS[copy.name]
    assert by_id(receiver.spans) == by_id(spans.from_folder(copy / "runs"))
    assert spans.total(receiver.requests, "torch.step.duration") == 5
    assert spans.total(receiver.requests, "torch.compiled_region.calls") == 15
    bodies = [record["body"]["stringValue"] for record in receiver.logs]
    assert sum("torch.step 5 is still running" in body for body in bodies) == LOG_COUNTS[copy.name]
    left = list((copy / folder).rglob("*.v1.*"))
    assert len(left) == (
        len(list((RELEASED / copy.name / folder).rglob("*.v1.*"))) * (folder == "runs")
    )
