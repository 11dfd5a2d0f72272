"""Servers: an app's own provider, requests as steps, and those that wait or are stuck."""

import asyncio
import http.client
import json
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from opentelemetry import context
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind

import torch_otel
from support import spans
from support.backends import is_listening
from support.findings import on_any_machine
from support.jobs import PROGRAMS, TIMEOUT, line_of
from support.models import compiled, double
from support.receiver import free_port, wait_for
from support.simulation import Rank
from torch_otel.core.steps.step import Step
from torch_otel.reporting import data
from torch_otel.reporting.run_builder import build_run
from torch_otel_exporters import CourierSpanProcessor, IndependentIdGenerator
from torch_otel_exporters.courier.writer import Writer
from torch_otel_exporters.settings import CourierConfig

SERVER = "serving/server.py"


def report_on(receiver):
    return data.build(build_run({"receiver": map(json.dumps, receiver.requests)}))


def new_provider(**options):
    resource = Resource({"service.name": "scorer"})
    return TracerProvider(resource=resource, id_generator=IndependentIdGenerator(), **options)


def serve(provider, requests, route="GET /score", work=lambda: None):
    for _ in range(requests):
        with provider.get_tracer("app").start_as_current_span(route, kind=SpanKind.SERVER):
            work()


def test_with_the_couriers_processor_counts_are_exact_and_no_span_comes_twice(jobs):
    provider, model = new_provider(), compiled(double)
    provider.add_span_processor(CourierSpanProcessor(output_dir=jobs.runs, exit_timeout=120))
    torch_otel.instrument(tracer_provider=provider, exit_timeout=120)
    serve(provider, 300, work=lambda: model(torch.ones(2)))
    assert provider.force_flush(120_000) and len(jobs.spans.named("torch.compile")) == 1
    torch_otel.uninstrument()
    provider.shutdown()
    found, report = jobs.spans, jobs.report()
    assert len({span.id for span in found}) == len(found) and not found.orphans()
    assert {span.resource["service.name"] for span in found} == {"scorer"}
    assert (report["steps"], report["functions"][0]["calls"], report["complete"]) == (
        300,
        300,
        True,
    )
    assert len(list(jobs.runs.iterdir())) == 1


def test_the_apps_flush_keeps_its_own_timeout_when_the_endpoint_hangs(receivers):
    receiver, provider = receivers().start(), new_provider()
    receiver.fault = "hang"
    provider.add_span_processor(CourierSpanProcessor(endpoint=receiver.url, exit_timeout=600))
    torch_otel.instrument(tracer_provider=provider, exit_timeout=600)
    serve(provider, 3)
    began = time.monotonic()
    assert not provider.force_flush(100) and time.monotonic() - began < 300
    receiver.fault = None
    torch_otel.uninstrument()
    provider.shutdown()


def test_with_a_stock_exporter_and_a_sampler_summaries_go_where_its_spans_go(receiver):
    module = over_grpc if receiver.protocol == "grpc" else over_http
    url = receiver.url + "/v1/traces" * (module is over_http)
    provider, model = new_provider(sampler=sampling.ParentBasedTraceIdRatio(0)), compiled(double)
    exporter = module.OTLPSpanExporter(endpoint=url, headers={"x-team": "ours"})
    provider.add_span_processor(BatchSpanProcessor(exporter))
    torch_otel.instrument(tracer_provider=provider, exit_timeout=120)
    serve(provider, 200, work=lambda: model(torch.ones(2)))
    torch_otel.uninstrument()
    provider.shutdown()
    report, found = report_on(receiver), receiver.spans
    assert [(row["route"], row["steps"]) for row in report["routes"]] == [("GET /score", 200)]
    assert len({span.id for span in found}) == len(found) and not found.named("GET")
    assert spans.total(receiver.requests, "torch.compiled_region.calls") == 200
    assert report["compiles"] == 1
    assert {headers.get("x-team") for headers in receiver.headers} == {"ours"}


def test_a_provider_with_no_known_destination_says_what_is_missing(caplog):
    torch_otel.instrument(tracer_provider=new_provider())
    assert "hangs and lines of code are not found" in caplog.text


def test_each_route_has_its_own_usual_time_and_explicit_steps_take_over(record, jobs):
    record(span_budget=1)
    provider = new_provider()

    def predict():
        with torch_otel.step():
            time.sleep(0.05)

    def check_health():
        with torch_otel.step():
            pass

    for _ in range(12):
        serve(provider, 1, "POST /predict", predict)
        serve(provider, 9, "GET /health", check_health)
    steps = record.spans.named("torch.step").having("torch.step.route", "POST /predict")
    assert all(step["torch.step.typical_duration"] >= 0.05 for step in steps[3:]) and len(steps) > 3
    assert sum(steps.values("torch.step.slow")) < 6
    report = jobs.report()
    heavy, light = report["routes"]
    assert (heavy["steps"], light["steps"], report["steps"]) == (12, 108, 120)
    assert heavy["p99"] >= heavy["p50"] >= 0.049
    text = jobs.cli("report", jobs.runs).stdout
    assert ": 120 requests, 0 compiles\n\nRequest time: " in text


def test_a_request_that_has_ended_gives_later_steps_no_route_and_training_takes_over(record, jobs):
    record()
    provider, weight = new_provider(), torch.nn.Parameter(torch.ones(1))

    def train():
        optimizer = torch.optim.SGD([weight])
        for _ in range(5):
            optimizer.step()

    def in_a_thread():
        serve(provider, 1, "GET /health")
        serve(provider, 1, "POST /train", train)
        with torch_otel.step():
            pass

    ThreadPoolExecutor(1).submit(in_a_thread).result()
    assert record.spans.named("torch.step").values("torch.step.source") == [
        "request",
        *["optimizer"] * 5,
        "explicit",
    ]
    report = jobs.report()
    assert [(row["route"], row["steps"]) for row in report["routes"]] == [("GET /health", 1)]
    assert not report["steps_are_requests"]


def test_a_request_leaves_its_threads_context_as_it_was(record):
    record()
    before = context.get_current()
    serve(new_provider(), 2)
    assert context.get_current() is before and record.total("torch.step.duration") == 2


def test_requests_of_varied_size_are_not_slow_and_a_real_stall_is(jobs):
    server, sizes = Rank(0, 1), random.Random(0)
    for number in range(3000):
        with mock.patch.object(Step, "attributes", {"http.route": "/generate"}):
            server.step(50 * sizes.lognormvariate(0, 0.7) + 3000 * (number == 2000))
            server.steps.judge_batch()
    server.write(jobs.runs, logs=server.steps.judge.take_route_counts())
    report = jobs.report()
    (finding,) = report["findings"]
    assert 2000 in finding["steps"] and len(finding["steps"]) < 4
    assert (
        report["routes"][0]["p50"] == report["step_time"]["median"] == pytest.approx(0.05, rel=0.05)
    )


def slow_model():
    def backend(graph, inputs):
        time.sleep(1)
        return graph

    return torch.compile(double, backend=backend, dynamic=False)


@pytest.mark.parametrize("earlier", [0, 12])
@pytest.mark.parametrize("behind", ["batcher", "event loop"])
def test_every_request_that_waits_behind_a_compile_links_to_it(record, jobs, behind, earlier):
    record()
    model, batcher = slow_model(), ThreadPoolExecutor(1)
    model(torch.ones(4))

    async def request(rows):
        with torch_otel.step():
            await asyncio.sleep(0.001)
            if behind == "batcher":
                await asyncio.wrap_future(batcher.submit(model, torch.ones(rows)))
            else:
                model(torch.ones(rows))

    async def main():
        for _ in range(earlier):
            await request(4)
        await asyncio.gather(request(6), *(request(4) for _ in range(30)))

    asyncio.run(main())
    (recompile,) = record.spans.having("torch.compile.recompile", True)
    waiting = record.spans.having("torch.step.slow_reason", "compile_wait")
    assert len(waiting) == 30 + (behind == "batcher")
    assert all(step.links == [(recompile.trace, recompile.id)] for step in waiting)
    assert min(waiting.values("torch.step.time.compile_wait")) > 0.9
    findings = jobs.findings()
    assert [finding["kind"] for finding in on_any_machine(findings)] == ["recompiles"]
    assert "compile_wait" not in [finding.get("reason") for finding in findings]


def test_gauges_tell_of_warm_up_and_of_the_limit(record):
    record()
    model, limit = (
        torch.compile(double, backend="eager", dynamic=False),
        torch._dynamo.config.recompile_limit,
    )
    model(torch.ones(2))
    assert (record.total("torch.compile.warm"), record.total("torch.compile.headroom")) == (
        0,
        limit - 1,
    )
    torch_otel.mark_warm()
    model(torch.ones(3))
    assert (record.total("torch.compile.warm"), record.total("torch.compile.headroom")) == (
        1,
        limit - 2,
    )


def test_a_forked_worker_does_not_report_its_parents_totals_again(jobs):
    assert jobs.run("serving/preloaded_workers.py").stdout.split() == ["2", "3"]


def test_forked_workers_share_a_run_and_no_trace(jobs):
    jobs.run("serving/forked_workers.py")
    report = jobs.report()
    assert report["steps"] == len({step.trace for step in jobs.spans.named("torch.step")}) == 10


@pytest.mark.integration
def test_an_unedited_server_under_opentelemetry_instrument(jobs, receivers):
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    if not launcher.exists():
        pytest.skip("needs opentelemetry-distro")
    receiver, port = receivers("grpc").start(), free_port()
    variables = receiver.env | {"TORCH_OTEL_OUTPUT_DIR": None, "OTEL_METRIC_EXPORT_INTERVAL": "500"}
    variables["OTEL_PYTHON_ID_GENERATOR"] = "torch_otel"
    app = ("--app-dir", (PROGRAMS / SERVER).parent, "server:app", "--port", port, "--no-access-log")
    jobs.launch(launcher, sys.executable, "-m", "uvicorn", *app, env=variables)
    wait_for(lambda: is_listening(port))

    def ask(path):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
        connection.request("GET", path)
        return connection

    def get(path):
        assert ask(path).getresponse().status == 200

    for _ in range(10):
        get("/batched")
    compiling = ask("/batched?rows=5")
    wait_for((jobs.folder / "compiling").exists)
    get("/batched")
    compiling.getresponse()
    get("/generate")
    open_requests = [ask(path) for path in (*["/events"] * 70, "/blocked", "/awaiting")]

    def stuck():
        get("/health")
        return len(set(receiver.every_span.named("torch.stall").values("torch.step.route"))) >= 2

    wait_for(stuck)
    wanted = {line_of(SERVER, name) for name in ("blocked", "awaiting")}

    def hangs():
        found = {f["location"] for f in report_on(receiver)["findings"] if f["kind"] == "hang"}
        return len(found) >= 2 and found

    assert wait_for(hangs) == wanted and len(open_requests) == 72
    wait_for(lambda: spans.total(receiver.requests, "torch.stuck_request.active") == 2)
    routes = {row["route"]: row["steps"] for row in report_on(receiver)["routes"]}
    assert (routes["GET /batched"], routes["GET /generate"]) == (12, 1)
    wait_for(lambda: receiver.spans.named("GET /generate"))
    found = receiver.spans
    assert len(found.having("torch.step.slow_reason", "compile_wait")) == 2
    assert found.named("torch.compile")[-1].trace == found.named("GET /generate")[0].trace
    assert len({span.id for span in found}) == len(found)


@pytest.mark.parametrize(("name", "kinds"), [("SIGTERM", []), ("SIGSEGV", ["interrupted"])])
def test_a_server_that_is_stopped_between_requests_has_not_died(jobs, name, kinds):
    job = jobs.start("serving/stopped_server.py", name)
    jobs.finish_after_courier(job, None)
    found = on_any_machine(jobs.findings())
    assert [(f["kind"], f["seconds"]) for f in found] == [(kind, 0) for kind in kinds]
    assert ": 2 requests, 0 compiles" in jobs.cli("report", jobs.runs).stdout


def test_a_server_that_stops_itself_as_uvicorn_does_has_counted_its_last_request(jobs):
    jobs.run("serving/stopped_server.py", "SIGTERM", status=-signal.SIGTERM)
    assert [(row["route"], row["steps"]) for row in jobs.report()["routes"]] == [("/predict", 2)]
    assert jobs.total("torch.step.duration") == 2


def test_a_signal_still_stops_a_server_whose_handler_interrupted_one_of_our_locks(jobs):
    variables = {"TORCH_OTEL_EXIT_TIMEOUT": "1"}
    jobs.run("serving/stopped_under_lock.py", env=variables, status=-signal.SIGTERM)


def test_a_recompile_that_the_warm_up_was_meant_to_make_is_no_finding(record, jobs):
    def backend(graph, inputs):
        time.sleep(0.2)
        return graph

    record()
    model = torch.compile(lambda x, mode: x + 1 if mode == "a" else x - 1, backend=backend)
    for mode in "ab":
        model(torch.ones(2), mode)
    assert record.spans and "warm-up" in jobs.findings("recompiles")[0]["fix"]
    torch_otel.mark_warm()
    assert record.spans and on_any_machine(jobs.findings()) == []


def test_a_request_that_waits_for_a_compile_in_a_model_worker_is_no_finding_of_its_own(jobs):
    server, worker = Rank(0, 1), Rank(0, 1)
    with mock.patch.object(Step, "attributes", {"http.route": "/predict"}):
        for number in range(200):
            server.step(20 + 2000 * (number in (100, 150)))
            server.steps.judge_batch()
    worker.now += 2000 * 10**6
    worker.step(0, compile_ms=2000)
    writer = Writer(CourierConfig({}, str(jobs.runs)))
    writer.put_spans(
        {"service.instance.id": "worker"}, [s for s in worker.spans if s.name != "torch.step"]
    )
    server.resource = {"service.instance.id": "server"}
    server.write(jobs.runs, logs=server.steps.judge.take_route_counts())
    (slow,) = jobs.findings("slow_steps")
    assert slow["steps"] == [150] and "Step 150 (/predict) took" in slow["message"]
