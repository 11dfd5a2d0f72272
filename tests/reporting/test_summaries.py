"""A report from summaries alone, against the report from the run folder of the same simulated job."""

import json
import random
import time

import pytest

from support.simulation import Rank
from support.tempo import Tempo
from torch_otel import schema
from torch_otel.importers import trace_stores
from torch_otel.importers.source import BadInput
from torch_otel.reporting import data, summary_format
from torch_otel.reporting.for_backends import stall_spans
from torch_otel.reporting.run_builder import build_run
from torch_otel.reporting.run_folder import read_run
from torch_otel.reporting.stored_runs import StoredRuns
from torch_otel_exporters.courier.writer import Occasion
from torch_otel_exporters.otlp import otlp_json, otlp_proto
from torch_otel_exporters.records import RUNNING, LogRecord


def simulate(folder, milliseconds, steps, numbers=range(3), size=3, slow_share=0.0):
    """Rank 1 straggles, rank 0 recompiles once, and the last rank waits for its input once."""
    ranks = [Rank(number, size) for number in numbers]
    for rank in ranks:
        chance, noise, shipped_at = random.Random(0), random.Random(rank.rank), rank.now
        rank.steps.ledger.lists.is_training = True
        for step in range(steps):
            work = milliseconds * (1.5 if rank.rank == 1 else 1) * noise.uniform(0.98, 1.02)
            compiling, fetching = 1500 * (step == steps // 2), 2000 * (step == steps * 3 // 4)
            fetching += 2 * milliseconds * (chance.random() < slow_share)
            own = {
                "compile_ms": compiling * (rank is ranks[0]),
                "input_ms": fetching * (rank is ranks[-1]),
            }
            wait = 1.6 * milliseconds - work + compiling + fetching - sum(own.values())
            rank.step(work, wait_ms=wait, **own)
            if rank.now - shipped_at > 10**9:
                shipped_at = rank.now
                rank.ship(folder)
        rank.ship(folder, Occasion.END)
    return ranks


def report_on(spans):
    lines = (otlp_json.dumps(otlp_json.spans_request({}, [span])) for span in spans)
    return data.build(build_run({"store": lines}))


def summaries_of(*ranks):
    return [span for rank in ranks for span in rank.for_backends if span.name == schema.SUMMARY]


@pytest.mark.parametrize(
    ("milliseconds", "steps", "numbers", "size"),
    [(300, 300, range(3), 3), (8, 6000, range(3), 3), (100, 1500, (0, 1, 2, 500), 1024)],
)
def test_summaries_give_the_folders_findings_and_totals(
    tmp_path, milliseconds, steps, numbers, size
):
    ranks = simulate(tmp_path, milliseconds, steps, numbers, size)
    spans = summaries_of(*ranks) * 2
    random.Random(0).shuffle(spans)
    whole, summed = data.build(read_run(tmp_path)), report_on(spans)
    assert (summed["steps"], summed["warnings"]) == (steps, whole["warnings"])
    for key in ("time", "step_time", "compile_seconds"):
        assert summed[key] == pytest.approx(whole[key], rel=0.01, abs=0.01), key
    costs = [{(f["kind"], f["rank"]): f["seconds"] for f in r["findings"]} for r in (whole, summed)]
    assert costs[0].keys() == {("straggler", 1), ("rank_stall", 0), ("slow_steps", numbers[-1])}
    assert costs[1] == pytest.approx(costs[0], rel=0.01)
    assert costs[1]["straggler", 1] == pytest.approx(steps * milliseconds / 2000, rel=0.03)


@pytest.mark.parametrize(("milliseconds", "slow_share"), [(3, 0), (20, 0), (20, 0.3), (500, 0)])
def test_a_rank_sends_under_a_kilobyte_a_second_within_tempos_limits(milliseconds, slow_share):
    (rank,) = simulate(None, milliseconds, 60_000 // milliseconds, [0], slow_share=slow_share)
    sent = sum(len(otlp_proto.encode_spans(rank.resource, [span])) for span in rank.for_backends)
    assert sent / (rank.now - Rank(0, 1).now) * 1e9 < 1000
    assert (
        max(len(str(value)) for s in summaries_of(rank) for value in s.attributes.values()) <= 2048
    )


def test_a_rank_sends_what_it_can_find_by_itself_and_blames_no_wait_on_itself():
    ranks = simulate(None, 300, 400)
    found = [[s for s in rank.for_backends if s.name == schema.FINDING] for rank in ranks]
    kinds = [[span.attributes["torch.finding.kind"] for span in spans] for spans in found]
    assert kinds == [["recompiles"], [], ["slow_steps"]]
    (stall,) = found[2]
    assert stall.end < ranks[2].now and stall.attributes["torch.finding.rank"] == 2
    assert stall.attributes["torch.finding.seconds"] == pytest.approx(2, rel=0.01)
    assert stall.links[0].trace_id == ranks[2].steps.identity.ids.trace_id(0, 300)


def test_a_report_says_when_a_summary_is_missing_cut_or_short_of_slow_steps():
    spans = summaries_of(*simulate(None, 300, 100, range(2), 2))
    assert report_on(spans)["complete"]
    report = report_on(spans[:1] + spans[2:])
    assert not report["complete"] and "lacks 1 of the summaries of rank 0" in report["warnings"][0]
    spans[1].attributes[f"{schema.SUMMARY_DATA}.0"] = spans[1].attributes[
        f"{schema.SUMMARY_DATA}.0"
    ][:256]
    assert "1 of its summaries are damaged or cut" in " ".join(report_on(spans)["warnings"])
    crowded = summaries_of(*simulate(None, 8, 4000, [500], 1024, slow_share=0.3))
    assert "had no room for" in " ".join(report_on(crowded)["warnings"])


def test_a_large_summary_takes_several_spans_and_a_newer_one_is_refused():
    noise = random.Random(0).randbytes(200_000).hex()
    summary = summary_format.Summary(
        1, {schema.RUN_ID: "large", "noise": noise}, 1, 1, is_last=True
    )
    (template,) = summaries_of(*simulate(None, 1, 8, [0], 1))[-1:]

    def spans():
        parts = summary_format.to_attributes(summary_format.pack(summary), "writer", 0)
        return [template._replace(attributes=attributes) for attributes in parts]

    assert len(spans()) > 2 and report_on(spans()[::-1])["run_id"] == "large"
    summary.version += 1
    with pytest.raises(BadInput, match="newer torch-otel"):
        report_on(spans())


def jaeger_download(spans):
    tags = [
        [{"key": k, "type": "string", "value": v} for k, v in s.attributes.items()] for s in spans
    ]
    listed = [
        {
            "traceID": "1",
            "spanID": f"{s.span_id:x}",
            "operationName": s.name,
            "references": [],
            "logs": [],
        }
        | {
            "startTime": s.start // 1000,
            "duration": (s.end - s.start) // 1000,
            "processID": "p1",
            "tags": own,
        }
        for s, own in zip(spans, tags, strict=True)
    ]
    trace = {
        "traceID": "1",
        "spans": listed,
        "processes": {"p1": {"serviceName": "job", "tags": []}},
    }
    return {"data": [trace], "total": 0, "errors": None}


def otlp(spans):
    return json.loads(otlp_json.dumps(otlp_json.spans_request({}, spans)))


def grafana_download(spans):
    (group,) = otlp(spans)["resourceSpans"]
    return {
        "batches": [
            {"resource": group["resource"], "instrumentationLibrarySpans": group["scopeSpans"]}
        ]
    }


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("form", [jaeger_download, grafana_download, lambda s: {"result": otlp(s)}])
def test_a_download_from_a_backends_page_is_read(jobs, form, indent):
    spans = summaries_of(*simulate(None, 300, 60))
    (jobs.folder / "traces.json").write_text(json.dumps(form(spans), indent=indent))
    report = json.loads(jobs.cli("report", "traces.json", "--json").stdout)
    assert report["findings"] == report_on(spans)["findings"] and report["complete"]
    (jobs.folder / "cut.json").write_text(json.dumps(form(spans), indent=indent)[:-50])
    assert "truncated" in jobs.cli("report", "cut.json", status=2).stderr


def test_a_search_that_fills_its_limit_is_divided_and_a_part_is_named(receivers, monkeypatch):
    receiver, ranks = (
        receivers(),
        [Rank(number, 6, clock_error=number * 10**10) for number in range(6)],
    )
    for rank in ranks:
        for _ in range(30):
            rank.step(500)
            rank.ship()
        rank.ship(None, Occasion.END)
        receiver.received.append(
            ("traces", otlp_proto.encode_spans(rank.resource, rank.for_backends))
        )
    monkeypatch.setattr(trace_stores, "_SEARCH_LIMIT", 3)
    monkeypatch.setattr("time.time", lambda: ranks[-1].now / 1e9)
    tempo = Tempo(receiver)
    with tempo.serving() as url:

        def read():
            return StoredRuns(trace_stores.connect(url, {}), 30 * 86400).read("simulated")

        for tempo.has_second_api in (False, True):
            run = read()
            assert (run.rank_count, run.warnings) == (6, [])
        monkeypatch.setattr(trace_stores, "_SEARCH_LIMIT", 2000)
        tempo.most_results, tempo.most_hours = 100, 24
        assert read().rank_count == 6
        tempo.finishes_searches, tempo.most_bytes = False, 1
        assert [warning.partition(": ")[2][:20] for warning in read().warnings] == [
            "Tempo did not finish",
            "Tempo gave only a pa",
        ]


def test_a_short_since_finds_a_job_whose_trace_began_earlier(receivers, monkeypatch):
    receiver, rank = receivers(), Rank(0, 1)
    for _ in range(180):
        rank.step(10_000)
        rank.ship()
    receiver.received.append(("traces", otlp_proto.encode_spans(rank.resource, rank.for_backends)))
    monkeypatch.setattr("time.time", lambda: rank.now / 1e9)
    with Tempo(receiver).serving() as url:
        runs = StoredRuns(trace_stores.connect(url, {}), 120)
        assert [run.run_id for run in runs.listed()] == ["simulated"]
        monkeypatch.setattr("time.time", lambda: rank.now / 1e9 + 86400)
        assert runs.listed() == []


@pytest.mark.parametrize(("minutes", "kinds"), [(5, []), (30, ["interrupted"])])
def test_no_death_is_sent_while_the_summaries_may_only_be_late(jobs, receivers, minutes, kinds):
    receiver, rank = receivers().start(), Rank(0, 1)
    rank.now = time.time_ns() - minutes * 60 * 10**9
    for _ in range(30):
        rank.step(500)
        rank.ship(logs=[LogRecord(rank.now, "", {schema.PROCESS_STATE: RUNNING})])
    receiver.received.append(("traces", otlp_proto.encode_spans(rank.resource, rank.for_backends)))
    with Tempo(receiver).serving() as url:
        jobs.cli("report", "--from", url, "--run", "simulated", "--send", env=receiver.env)
    assert receiver.every_span.named("torch.finding").values("torch.finding.kind") == kinds


def test_a_download_without_summaries_is_said_to_be_a_sample(jobs):
    rank = Rank(0, 1)
    for _ in range(500):
        rank.step(20, compile_ms=900 * (rank.steps.count == 300))
    (jobs.folder / "traces.json").write_text(json.dumps(jaeger_download(rank.spans)))
    report = json.loads(jobs.cli("report", "traces.json", "--json").stdout)
    assert not report["complete"] and "which are a sample" in report["warnings"][0]
    assert [finding["kind"] for finding in report["findings"]] == ["recompiles"]


@pytest.mark.parametrize(
    ("activity", "seconds", "step", "has_stepped", "is_error"),
    [
        ("other", 6, 0, False, True),
        ("other", 6, None, True, True),
        ("other", 6, None, False, False),
        ("collective", 6, 9, True, False),
        ("collective", 96, 9, True, True),
        ("checkpoint", 96, 9, True, None),
        ("other", 3, 9, True, None),
    ],
)
def test_a_stall_is_an_error_only_if_it_is_not_an_ordinary_wait(
    activity, seconds, step, has_stepped, is_error
):
    facts = {schema.STALL_ACTIVITY: activity, schema.STALLED_FOR: seconds}
    facts |= {} if step is None else {schema.STEP_NUMBER: step}
    span = stall_spans.span_for(LogRecord(10**18, "stuck", facts, 1, 2), {}, has_stepped)
    assert (span and span.error is not None) == is_error
