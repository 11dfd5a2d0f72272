"""What a courier knows must survive its own death, and a step of the wall clock."""

import time

import pytest

from support import spans
from torch_otel_exporters.courier.batcher import Batcher
from torch_otel_exporters.courier.writer import Writer
from torch_otel_exporters.journal import Frame, Kind
from torch_otel_exporters.records import SpanRecord
from torch_otel_exporters.settings import CourierConfig


def test_totals_go_on_in_one_series_that_never_falls(jobs, receivers):
    receiver = receivers().start()
    result = jobs.run("exporters/loses_couriers.py", env=receiver.env)
    assert result.stderr.count("restarted") == 3
    for requests in (receiver.requests, list(spans.requests_in(jobs.runs))):
        metrics = [m for _, m in spans.items(requests, "Metrics", "metrics") if m["name"] == "work"]
        points = [point for metric in metrics for point in metric["sum"]["dataPoints"]]
        values = [int(point["asInt"]) for point in points]
        # The run folder also has the newest totals, from before any of them were sent.
        assert values == sorted(values) and set(values) - {1010} == {2010, 3010}
        assert len({point["startTimeUnixNano"] for point in points}) == 1
        assert spans.total(requests, "torch_otel.dropped") == 7
    assert jobs.spans.one("never ended")["torch_otel.interrupted"]


def test_running_and_queued_tasks_are_done_once_by_the_next_courier(jobs):
    assert "restarted" in jobs.run("exporters/queues_tasks.py").stderr
    assert sorted(span.name for span in jobs.spans) == ["queued", "running"]


@pytest.mark.parametrize("hours", [-1, 1])
def test_an_open_span_keeps_its_age_when_the_wall_clock_steps(tmp_path, monkeypatch, hours):
    wall, steady = 10**18, 0
    monkeypatch.setattr(time, "time_ns", lambda: wall)
    monkeypatch.setattr(time, "monotonic_ns", lambda: steady)
    batcher = Batcher(Writer(CourierConfig({}, str(tmp_path / "run"))), 1, {}, None)
    batcher.handle(Frame(1, Kind.OPEN, SpanRecord(1, 1, 0, "open", wall, 0, {}).pack()))
    wall, steady = wall + 500 + hours * 3600 * 10**9, 500
    batcher.follow_clock()
    batcher.interrupt_open_spans(None, wall)
    (span,) = spans.from_folder(tmp_path / "run")
    assert (span.start, span.end) == (wall - 500, wall)
