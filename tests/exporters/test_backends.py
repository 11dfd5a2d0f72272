"""The main job against real backends, read back from each. Run by `./nox -s backends`."""

import json
import os
import re
import shlex
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from support import prometheus, spans
from support.backends import chromium, fetch, is_listening, old_jaeger, program, serving
from support.jobs import ROOT, TIMEOUT, our_lines
from support.receiver import free_port, wait_for
from support.stalls import simulate_work
from torch_otel import schema
from torch_otel_exporters.otlp import otlp_json

pytestmark = pytest.mark.backends
CONFIGS = ROOT / "exporters" / "torch_otel_exporters" / "configs"
STACK = CONFIGS / "grafana-stack"
JOB = "exporters/every_kind_of_span.py"
WANTED = {
    "torch.step",
    "load",
    "torch.compile",
    "torch.guards.evaluate",
    "torch.cache_lookup",
    "torch.compiled_region",
    "torch.pregraph_bytecode",
    "aten::mul",
}


def run_main_job(jobs, **variables):
    result = jobs.run(
        JOB, env={f"OTEL_EXPORTER_OTLP_{key}": value for key, value in variables.items()}
    )
    assert {span.kind for span in jobs.spans} >= WANTED
    return [s for s in jobs.spans if s.name != "torch.startup"], our_lines(result.stderr)


def test_jaeger_stores_the_tree_and_its_ui_shows_it(jobs, receivers):
    receiver = receivers().start()
    sent, _ = run_main_job(jobs, ENDPOINT=receiver.url)
    with old_jaeger() as (query, relay):
        assert relay(receiver.spans)

        def stored():
            found = fetch(f"{query}/api/traces/{sent[0].trace}")
            return (
                found and len(found["data"][0]["spans"]) == len(sent) and found["data"][0]["spans"]
            )

        found = wait_for(stored)
        page = chromium(
            jobs.folder,
            "--virtual-time-budget=10000",
            "--window-size=1400,2000",
            "--dump-dom",
            f"{query}/trace/{sent[0].trace}",
        )
    parents = {span["spanID"]: "".join(r["spanID"] for r in span["references"]) for span in found}
    assert parents == {span.id: span.parent for span in sent} and not any(
        span["warnings"] for span in found
    )
    assert all(
        name in page
        for name in ("torch.step", "torch.compile", "bytecode_tracing", "torch.compiled_region")
    )


@pytest.mark.parametrize("way", ["grpc", "http/protobuf", "http/json", "files"])
def test_the_collectors_receiver_in_otel_tui(jobs, way):
    ports = {"grpc": free_port(), "http": free_port()}
    command = [
        program("otel-tui"),
        "--host",
        "127.0.0.1",
        "--disable-internal-metrics",
        *(f"--{k}={v}" for k, v in ports.items()),
    ]
    if way == "files":
        sent, _ = run_main_job(jobs)
        joined = jobs.folder / "all.jsonl"
        joined.write_bytes(b"".join(file.read_bytes() for file in jobs.runs.rglob("*.jsonl")))
        command += ["--from-json-file", str(joined)]

    def tmux(*arguments):
        return subprocess.run(
            [program("tmux"), "-S", "tmux", *arguments],
            capture_output=True,
            text=True,
            check=True,
            timeout=TIMEOUT,
        ).stdout

    tmux("new-session", "-d", "-x", "220", "-y", "120", f"exec {shlex.join(command)}")
    pid = int(tmux("display", "-p", "#{pane_pid}"))
    try:
        wait_for(lambda: all(map(is_listening, ports.values())))
        if way != "files":
            sent, complaints = run_main_job(
                jobs, ENDPOINT=f"http://127.0.0.1:{ports[way[:4]]}", PROTOCOL=way
            )
            assert complaints == []
        roots = ("torch.step", "torch.startup")
        wait_for(lambda: all(root in tmux("capture-pane", "-p") for root in roots))
        rows = re.findall(r"^. +main-job.*", tmux("capture-pane", "-p"), re.MULTILINE)
        position = next(n for n, row in enumerate(rows) if "torch.step" in row)
        tmux("send-keys", "Down", "Home", *["Down"] * position, "Enter")
        wait_for(lambda: all(name[:18] in tmux("capture-pane", "-p") for name in WANTED))
        assert sent[0].trace in tmux("capture-pane", "-p")
    finally:
        os.kill(pid, 9)


def test_mlflow(jobs):
    if not shutil.which("mlflow"):
        pytest.skip("needs `./nox -s backends -- --mlflow`")
    port = free_port()
    command = [
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
        "--backend-store-uri",
        "sqlite:///ml.db",
    ]
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with serving(command, [port], **quiet):
        url = f"http://127.0.0.1:{port}"
        sent, _ = run_main_job(
            jobs, TRACES_ENDPOINT=f"{url}/v1/traces", HEADERS="x-mlflow-experiment-id=0"
        )
        found = fetch(
            f"{url}/api/3.0/mlflow/traces/get?trace_id=tr-{sent[0].trace}&allow_partial=true"
        )
    stored = {(span["name"], int(span["start_time_unix_nano"])) for span in found["trace"]["spans"]}
    assert stored == {(span.name, span.start) for span in sent}


def test_your_own_jaeger_or_tempo(jobs):
    endpoint, query = os.environ.get("BACKEND_OTLP_URL"), os.environ.get("BACKEND_QUERY_URL")
    if not endpoint or not query:
        pytest.skip("set BACKEND_OTLP_URL and BACKEND_QUERY_URL to a backend that you started")
    sent, _ = run_main_job(jobs, ENDPOINT=endpoint)

    def stored():
        # Tempo and Jaeger 1 answer at the first path, and Jaeger 2 at the second.
        text = json.dumps(
            [fetch(f"{query}/api/{path}/{sent[0].trace}") for path in ("traces", "v3/traces")]
        )
        names = {span.name for span in sent if json.dumps(span.name) in text}
        return names if len(names) == len({span.name for span in sent}) else None

    assert {name.partition(" ")[0] for name in wait_for(stored)} >= WANTED


@pytest.mark.parametrize("folder", ["jaeger", "grafana-stack"])
def test_compose_files_are_valid_and_publish_on_localhost_only(folder):
    command = [
        program("docker-compose"),
        "-f",
        CONFIGS / folder / "compose.yaml",
        "config",
        "--format",
        "json",
    ]
    for service in json.loads(
        subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT).stdout
    )["services"].values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(os.path.isfile(volume["source"]) for volume in service.get("volumes", ()))


TROUBLED = "exporters/troubled_rank.py"


def test_alerts_and_dashboard_queries_against_what_we_export(jobs, receivers):
    refusing = receivers().start()
    refusing.fault = 400
    for rank in "01":
        jobs.run(
            TROUBLED,
            env={
                "RANK": rank,
                "WORLD_SIZE": "2",
                "TORCH_OTEL_RUN_ID": "r",
                **(refusing.env if rank == "1" else {}),
            },
        )
    # This job has no GPU, no stuck request and its tap, so these come from the schema and the encoder.
    made_up = {
        (instrument, ((schema.DEVICE, 0),)): 1
        for instrument in (schema.MEMORY_ALLOCATED, schema.MEMORY_RESERVED)
    }
    made_up |= {(schema.STUCK_REQUESTS, ()): 0, (schema.MISSING, (("feature", "lines"),)): 1}
    requests = [
        *spans.requests_in(jobs.runs),
        otlp_json.metrics_request({schema.RUN_ID: "r", schema.RANK: 0}, made_up, 1, 2),
    ]
    series, count = prometheus.series(requests), prometheus.count
    # A few seconds of imports or of a first compile would stay at their peak, as if stuck.
    brief = re.compile(r'activity="(other|unclear|between).*"|^torch_compile_active.*rank="0"')
    series = [entry for entry in series if not brief.search(entry["series"])]
    passing = ("TorchRecompilingAfterWarmup", "TorchEagerFallback", "TorchTelemetryDropped")
    firing = 'count by (alertname) (ALERTS{{alertname=~"{}",alertstate="firing"}})'.format
    checks = [count(firing("|".join(passing)), 5, 3), count(firing(".+"), 5, 3)]
    checks += [count(firing("TorchCompileStuck"), 30, 1), count(firing(".+"), 30, 1)]
    checks.append(count('ALERTS{service_name="",host_name=""}', 5, 0))
    checks.append(count('ALERTS{torch_distributed_rank="0"}', 30, 0))
    queries = [query for _, query in prometheus.panel_queries("r")]
    # This job has no collectives, so the panels that compare ranks by their waits must stay empty.
    by_waits = re.compile('torch:(own|peers)_work|category="collective"')
    checks += [count(f"count({q})", 10, int(not by_waits.search(q))) for q in queries]
    healthy = [entry for entry in series if 'rank="0"' in entry["series"]]
    growing = prometheus.series(requests, grows=True), [count(firing("TorchRankDiverges"), 30, 1)]
    prometheus.check(
        jobs, (series, checks), growing, (healthy, [count("ALERTS", m, 0) for m in (5, 30)])
    )


def one_slow(rank, milliseconds):
    return lambda number, step=0: milliseconds if number == rank else 100


def heavy_stage(milliseconds, usual=100):
    return lambda rank, step: milliseconds if rank >= 12 else usual


STRAGGLER = 'alertname="TorchStraggler",torch_distributed_rank="{}"'.format
HEAVY_STAGE = 'alertname="TorchHeavyStage",torch_pipeline_stage="{}"'.format
SIMULATED_JOBS = {
    "healthy": ({"work": lambda rank, step: 100}, []),
    "straggler": ({"work": one_slow(5, 112)}, [STRAGGLER(5)]),
    "too little": ({"work": one_slow(5, 108)}, []),
    "between steps": ({"work": lambda *_: 20, "between": one_slow(5, 140)}, [STRAGGLER(5)]),
    "heavy stage": ({"work": heavy_stage(115)}, [HEAVY_STAGE(3)]),
    "stage under the floor": ({"work": heavy_stage(12, 10)}, []),
    "under 3% of a step": (
        {"work": lambda rank, step: 400 if rank >= 12 else 25 if rank == 1 else 20},
        [HEAVY_STAGE(3)],
    ),
    "an even number of unequal peers": (
        {"work": lambda rank, step: (100, 100, 108, 112)[rank % 4]},
        [],
    ),
    "uneven batches": (
        {"work": lambda rank, step: 150 if step % 4 == rank % 4 else 100},
        ['alertname="TorchEveryRankWaits"'],
    ),
}


def alert_for(finding):
    if finding["kind"] == "straggler":
        return STRAGGLER(finding["rank"])
    is_a_stage = finding["reason"] == "stage"
    return HEAVY_STAGE(finding["stage"]) if is_a_stage else 'alertname="TorchEveryRankWaits"'


@pytest.mark.parametrize("name", SIMULATED_JOBS)
def test_the_rules_and_the_report_come_to_one_verdict(jobs, name):
    job, alerts = SIMULATED_JOBS[name]
    simulate_work(jobs.runs, ranks=16, stage_size=4, **job)
    uneven = [f for f in jobs.findings() if f["kind"] in ("straggler", "imbalance")]
    assert sorted(set(map(alert_for, uneven))) == alerts
    checks = [prometheus.count(f'ALERTS{{{alert},alertstate="firing"}}', 30, 1) for alert in alerts]
    checks.append(prometheus.count("ALERTS", 30, len(alerts)))
    queries = [query for _, query in prometheus.panel_queries("simulated")]
    checks += [prometheus.count(f"count({query})", 10, 1) for query in queries if "torch:" in query]
    prometheus.check(jobs, (prometheus.series(spans.requests_in(jobs.runs), grows=True), checks))


def test_the_rules_leave_out_the_categories_that_the_report_does():
    assert f'category!~"{"|".join(schema.NOT_OWN_WORK)}"' in (STACK / "alerts.yaml").read_text()


@pytest.mark.parametrize(
    ("activity", "peers", "alert"),
    [
        ("other", "collective", 'alertname="TorchRankHangs",torch_distributed_rank="1"'),
        ("between_steps", "collective", 'alertname="TorchRankHangs",torch_distributed_rank="1"'),
        ("between_steps", "between_steps", None),
        ("collective", "collective", 'alertname="TorchAllRanksWait"'),
        ("checkpoint", "collective", None),
        ("busy", "collective", None),
        ("between_steps", "idle", None),
        ("other", "idle", 'alertname="TorchRankHangs",torch_distributed_rank="1"'),
    ],
)
def test_a_hang_alert_never_names_a_rank_that_waits(jobs, activity, peers, alert):
    requests = [
        otlp_json.metrics_request(
            {schema.RUN_ID: "r", schema.RANK: rank},
            {(schema.STALLED, ((schema.STALL_ACTIVITY, doing),)): 1},
            1,
            2,
        )
        for rank, doing in enumerate([peers, activity, peers])
    ]
    checks = [
        prometheus.count(f"ALERTS{{{labels}}}", 10, int(bool(alert)))
        for labels in ("", alert or "")
    ]
    prometheus.check(jobs, (prometheus.series(requests), checks))


def test_every_alert_can_be_routed_and_ends_with_its_cause(jobs):
    resource = {schema.RUN_ID: "r", schema.SERVICE: "scorer", schema.HOST: "node"}
    first_compile = tuple(
        zip(schema.METRICS[schema.COMPILES], ("forward", "compiled", "none", True), strict=True)
    )
    points = {(schema.COMPILES, first_compile): 1, (schema.STUCK_REQUESTS, ()): 1}
    series = prometheus.series([otlp_json.metrics_request(resource, points, 1, 2)])
    series[1]["values"] = "1x10 0x30"
    routed = (
        'ALERTS{{alertname="{}",service_name="scorer",host_name="node",alertstate="firing"}}'.format
    )
    checks = [
        prometheus.count(routed(name), 5, 1)
        for name in ("TorchRecompilingAfterWarmup", "TorchRequestStuck")
    ]
    prometheus.check(jobs, (series, [*checks, prometheus.count("ALERTS", 15, 0)]))


def test_the_trace_panels_and_links_name_only_what_we_export():
    text = unquote((STACK / "dashboard.json").read_text())
    declared = {entry.name for section in schema.SECTIONS.values() for entry in section}
    used = set(re.findall(r"\b(?:span|resource)\.([a-z_.]+)", text))
    assert {schema.STACK, "torch.finding.message"} <= used <= declared
    sources = (STACK / "grafana-datasources.yaml").read_text()
    assert set(re.findall(r'"uid": ?"(\w+)"', text)) == {"tempo"} and "uid: tempo" in sources
