"""How many series a rank makes, and the dashboard and alerts against a real VictoriaMetrics."""

import re
import shutil
import subprocess
import time

import pytest
import requests

from support import prometheus, spans
from support.backends import is_listening
from support.prometheus import STACK
from support.receiver import free_port, wait_for

PROGRAM = "launchers/many_functions.py"


def as_rank(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "1024", "TORCH_OTEL_RUN_ID": "r"}


@pytest.mark.integration
def test_a_rank_beyond_the_detail_ranks_has_few_series_and_the_same_totals(jobs, receivers):
    detailed, other = receivers().start(), receivers().start()
    for job in [
        jobs.start(PROGRAM, env=as_rank(n) | r.env) for n, r in ((0, detailed), (8, other))
    ]:
        jobs.finish(job)
    assert (
        len(prometheus.series(other.requests))
        <= 100
        < 500
        < len(prometheus.series(detailed.requests))
    )
    for name in (
        "compile.count",
        "cache_lookup.calls",
        "cache_lookup.duration",
        "compiled_region.calls",
    ):
        totals = {spans.total(receiver.requests, f"torch.{name}") for receiver in (detailed, other)}
        assert len(totals) == 1 and totals != {0}, name


@pytest.fixture
def store(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"-httpListenAddr={address}",
        f"-storageDataPath={tmp_path / 'store'}",
        "-loggerLevel=ERROR",
    ]
    flags += [
        "-opentelemetry.usePrometheusNaming",
        "-search.latencyOffset=0s",
        "-search.disableCache",
        "-search.maxQueryLen=1000000",  # an alert is long once its recording rules are written out
    ]
    with subprocess.Popen([shutil.which("victoria-metrics"), *flags]) as server:
        try:
            wait_for(lambda: is_listening(int(address.rpartition(":")[2])))
            yield f"http://{address}"
        finally:
            server.kill()


def ask(store, query, at=None):
    answer = requests.post(f"{store}/api/v1/query", {"query": query, "time": at}, timeout=60).json()
    assert answer["status"] == "success", (query, answer)
    return answer["data"]["result"]


def written_out(query, recorded):
    """No rules run in this store, so each use of one becomes its expression, narrowed alike."""

    def expression(use):
        text = f"({recorded[use[1]]})"
        for label, operator, value in re.findall(r'(\w+)([=!][=~]?)(".*?")', use[2] or ""):
            function = "label_mismatch" if operator.startswith("!") else "label_match"
            text = f'{function}({text}, "{label}", {value})'
        return text

    return re.sub(r"(torch:[\w:]+)(\{.*?\})?", expression, query)


def rules():
    """The recording rules and the alerts, each with the recording rules that it uses written out."""
    import yaml

    groups = yaml.safe_load((STACK / "alerts.yaml").read_text())["groups"]
    recorded, found = {}, {}
    for rule in (rule for group in groups for rule in group["rules"]):
        expression = written_out(rule["expr"], recorded)
        (recorded if "record" in rule else found)[rule.get("record") or rule["alert"]] = expression
    return recorded, found


@pytest.mark.launchers
@pytest.mark.parametrize("way", ["courier", "provider"])
def test_every_query_and_alert_on_victoria_metrics(jobs, store, way):
    variables = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{store}/opentelemetry/v1/metrics"}
    for job in [jobs.start(PROGRAM, way, env=as_rank(n) | variables) for n in (0, 8)]:
        assert "refused" not in jobs.finish(job).stderr

    def has_both_ranks():
        requests.get(f"{store}/internal/force_flush", timeout=60)
        return len(ask(store, "torch_step_duration_seconds_count == 40")) == 2

    wait_for(has_both_ranks)
    recorded, alerts = rules()
    empty = {
        title
        for title, query in prometheus.panel_queries("r")
        if not ask(store, written_out(query, recorded))
    }
    # This job has no GPU, cache, loss or collective.
    # Only a courier sees compiles and stalls while they last.
    passing = {"Long compiles running now", "Ranks that make no progress"}
    passing |= {"Work in a step by phase"}
    if way == "provider":
        passing |= {"Start-up by part", "Host memory", "Processes killed for memory"}
    assert empty - passing == {
        "CUDA memory",
        "Compile caches",
        "Telemetry dropped",
        "Tokens a second",
        "Stuck requests",
        "Own work by pipeline stage",
        "Own work against the stage's median, slowest ranks",
        "Time in collectives, on the rank that waits least",
        "Processes that cannot measure something",
    }
    firing = {name: found for name, query in alerts.items() if (found := ask(store, query))}
    # That alert must hold for ten minutes. In this job's four seconds, one pause can tip it.
    firing.pop("TorchStraggler", None)
    assert firing.keys() == {"TorchRecompilingAfterWarmup", "TorchEagerFallback"}
    ranks = {r["metric"]["torch_distributed_rank"] for r in firing["TorchRecompilingAfterWarmup"]}
    assert ranks == {"0", "8"}
    series = requests.get(
        f"{store}/api/v1/series", {"match[]": '{torch_distributed_rank="8"}'}, timeout=60
    )
    assert 30 < len(series.json()["data"]) <= 100


@pytest.mark.launchers
def test_an_old_recompile_does_not_fire_again_after_a_gap(store):
    now, labels = int(time.time()), 'torch_compile_after_warmup="true",torch_compile_cause="shape"'
    counts = {"old": dict.fromkeys([*range(60, 20, -1), 2, 1], 1), "new": {30: 1, 2: 2, 1: 2}}
    lines = [
        f'torch_compile_count_total{{{labels},torch_run_id="{run}"}} {count} {(now - 60 * ago) * 1000}'
        for run, by_minute in counts.items()
        for ago, count in by_minute.items()
    ]
    requests.post(f"{store}/api/v1/import/prometheus", "\n".join(lines), timeout=60)

    def firing():
        requests.get(f"{store}/internal/force_flush", timeout=60)
        return ask(store, rules()[1]["TorchRecompilingAfterWarmup"], now)

    assert [result["metric"]["torch_run_id"] for result in wait_for(firing)] == ["new"]
