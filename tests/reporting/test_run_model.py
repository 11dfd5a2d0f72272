"""A Run from OTLP JSON as other writers lay it out."""

import json

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from torch_otel import schema
from torch_otel.importers.source import BadInput
from torch_otel.reporting import data, page
from torch_otel.reporting.run import RowEvent, StepKey, Wait
from torch_otel.reporting.run_builder import build_run
from torch_otel_exporters.otlp import otlp_json
from torch_otel_exporters.records import DROP_REASON, DROP_SIGNAL, SpanRecord

EAGER = {schema.LOOKUP_RESULT: "eager", schema.FUNCTION: "forward"}
SECOND = 10**9


def counter(instrument, labels, value, start=1):
    points = {(instrument, tuple(labels.items())): value}
    return otlp_json.dumps(otlp_json.metrics_request({}, points, start, start + 1))


def spans(*records, resource=None):
    return otlp_json.dumps(otlp_json.spans_request(resource or {}, records))


def report_of(*lines):
    return data.build(build_run({"lines": iter(lines)}))


def eager_calls(*lines):
    return {f["name"]: f["eager_calls"] for f in report_of(*lines)["functions"]}


@pytest.mark.parametrize(
    "labels",
    [EAGER, dict(reversed(EAGER.items())), {"added.by.a.collector": "hit", **EAGER}],
    ids=["declared order", "reversed", "an extra label"],
)
def test_labels_are_read_by_key(labels):
    assert eager_calls(counter(schema.LOOKUPS, labels, 500)) == {"forward": 500}


def test_a_label_that_was_removed_leaves_the_count():
    line = counter(schema.LOOKUPS, {schema.LOOKUP_RESULT: "eager"}, 500)
    assert eager_calls(line) == {"unknown": 500}


def test_the_reason_for_a_drop_is_read_by_key():
    line = counter(schema.DROPPED, {DROP_SIGNAL: "traces", DROP_REASON: "spool_full"}, 7)
    (finding,) = report_of(line)["findings"]
    assert (finding["kind"], finding["spool_full"]) == ("telemetry_dropped", 7)


def test_a_running_total_counts_once_in_any_order_of_lines_and_labels():
    later = counter(schema.LOOKUPS, EAGER, 500)
    earlier = counter(schema.LOOKUPS, dict(reversed(EAGER.items())), 200)
    assert eager_calls(earlier, later) == eager_calls(later, earlier) == {"forward": 500}


def test_a_total_that_starts_again_is_added():
    lines = counter(schema.LOOKUPS, EAGER, 500), counter(schema.LOOKUPS, EAGER, 20, start=9)
    assert eager_calls(*lines) == {"forward": 520}


@pytest.mark.parametrize("value", [None, "NaN", "Infinity"])
def test_a_point_without_a_number_loses_only_itself(value):
    points = {(schema.LOOKUPS, tuple(EAGER.items())): 500}
    points[schema.REGION_CALLS, ((schema.FUNCTION, "forward"),)] = value
    report = report_of(otlp_json.dumps(otlp_json.metrics_request({}, points, 1, 2)))
    (function,) = report["functions"]
    assert (function["eager_calls"], function["calls"], report["warnings"]) == (500, 0, [])


def test_rows_and_waits_have_named_fields():
    numbered = {schema.STEP_NUMBER: 4, schema.STEP_EPOCH: 2}
    step = SpanRecord(1, 1, 0, schema.STEP, SECOND, 4 * SECOND, numbered, [("note", 1, {"a": 1})])
    step = step._replace(error="only failed steps are kept whole")
    inside = SpanRecord(1, 2, 1, "gloo:all_reduce", 2 * SECOND, 3 * SECOND, {})
    outside = inside._replace(start=5 * SECOND, end=6 * SECOND)
    line = spans(step, inside, outside, resource={schema.RESTART_COUNT: 1})
    ((process, row),) = build_run({"lines": [line]}).rows(schema.STEP)
    assert row.events == [RowEvent(name="note", attributes={"a": 1})]
    assert process.step_key(row) == StepKey(restart=1, epoch=2, number=4)
    assert process.waits_in(row) == [Wait(start=2 * SECOND, seconds=1.0, operation="all_reduce")]


def test_json_from_the_protobuf_library_gives_the_same_report():
    step = SpanRecord(1, 1, 0, schema.STEP, 0, SECOND, {schema.STEP_NUMBER: 3}, error="no memory")
    rewritten = json_format.MessageToJson(
        json_format.Parse(spans(step), ExportTraceServiceRequest())
    )
    assert "STATUS_CODE_ERROR" in rewritten
    report = report_of(rewritten)
    assert report == report_of(spans(step))
    assert report["findings"][0]["message"] == "The process failed in step 3, its last (no memory)."


def test_null_attributes_and_empty_values_lose_nothing():
    step = {"name": schema.STEP, "attributes": [{"key": "empty"}]}
    group = {"resource": {"attributes": None}, "scopeSpans": [{"spans": [step]}]}
    report = report_of(json.dumps({"resourceSpans": [group]}))
    (warning,) = report["warnings"]
    assert report["steps"] == 1 and warning.startswith("it holds no metrics")


def test_a_run_needs_no_folder():
    run = build_run({"backend": ['{"resourceSp', counter(schema.LOOKUPS, EAGER, 500)]})
    report = data.build(run)
    assert (report["run_id"], report["folder"]) == ("unknown", None)
    assert report["warnings"] == ["backend: 1 torn or damaged lines were left out"]
    assert "500 calls ran eagerly" in page.render(run, report)


def test_lines_without_telemetry_are_refused():
    with pytest.raises(BadInput, match="no OTLP JSON"):
        build_run({"lines": ["{}", "text"]})
