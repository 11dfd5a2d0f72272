"""The courier against endpoints and disks that misbehave."""

import resource
import shlex
import shutil
import subprocess

import pytest

from support import spans
from support.jobs import TIMEOUT, couriers_of, our_lines
from support.kineto_files import document, event
from support.receiver import wait_for
from support.waits import read_line
from torch_otel_exporters.courier.spool import Spool

ON_COMMAND = "exporters/batches_on_command.py"  # beside its batches, it makes one torch.startup
SECRET = {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20hunter2"}


def command(job, count, size=1, timeout=60):
    job.stdin.write(f"{count} {size} {timeout}\n")
    job.stdin.flush()
    return read_line(job.stdout).strip() == "True"


def spool_files(jobs):
    return list((jobs.folder / "tmp").rglob("*.pb"))


def dropped(jobs, reason):
    return jobs.total("torch_otel.dropped", {"reason": reason, "signal": "traces"})


@pytest.mark.parametrize("fault", ["down", "hang", "reset", 429, 503])
def test_an_outage_from_the_start_and_another_later(jobs, receiver, fault):
    # A healthy request that outlasts the timeout is sent twice, so only a hang gets a short one.
    timeout = "5000" if fault == "hang" else "60000"
    job = jobs.start(ON_COMMAND, env={**receiver.env, "OTEL_EXPORTER_OTLP_TIMEOUT": timeout})
    lines = []
    for _ in range(2):
        receiver.stop() if fault == "down" else setattr(receiver, "fault", fault)
        assert not command(job, 100, timeout=0.2)
        lines.append(read_line(job.stderr))
        assert spool_files(jobs)
        receiver.start() if fault == "down" else setattr(receiver, "fault", None)
        assert command(job, 100)
        lines.append(read_line(job.stderr))
    lines += jobs.finish(job).stderr.splitlines()
    assert ["unreachable" in line for line in lines] == [True, False] * 2 and "is back" in lines[1]
    ids = receiver.span_ids()
    assert len(ids) == len(set(ids)) == 405 and spool_files(jobs) == []


@pytest.mark.parametrize("fault", ["down", "hang"])
def test_exit_leaves_the_rest_for_send(jobs, receiver, fault):
    receiver.stop() if fault == "down" else setattr(receiver, "fault", fault)
    variables = {**receiver.env, **SECRET, "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000"}
    job = jobs.start(ON_COMMAND, env={**variables, "TORCH_OTEL_EXIT_TIMEOUT": None})
    command(job, 50, timeout=0)
    assert "hunter2" not in str(couriers_of(job.pid)[0].cmdline())
    result = jobs.finish(job)
    (line,) = [line for line in our_lines(result.stderr) if "torch-otel send" in line]
    assert "hunter2" not in result.stderr
    for file in [*spool_files(jobs), *jobs.runs.rglob("*.jsonl")]:
        assert b"hunter2" not in file.read_bytes() and ".v1." in file.name
        assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    receiver.start() if fault == "down" else None
    receiver.fault, send = 401, shlex.split(line.partition("torch-otel send ")[2])
    assert "hunter2" not in jobs.cli("send", *send, env=variables, status=1).stderr
    receiver.fault = None
    sent, count = jobs.cli("send", *send, env=variables).stdout, len(receiver.every_span)
    assert f"Sent {count} spans" in sent and f" {count} spans were not" in line
    assert len(receiver.spans) == 52 and spool_files(jobs) == []


@pytest.mark.parametrize("fault", [400, 401, "partial"])
def test_a_refusal_is_named_once_counted_and_not_retried(jobs, receiver, fault):
    receiver.fault = fault
    job = jobs.start(ON_COMMAND, env={**receiver.env, **SECRET})
    assert [command(job, 4) for _ in range(3)] == [False] * 3
    errors = jobs.finish(job).stderr
    assert sum("refused" in line for line in our_lines(errors)) == 1 and "hunter2" not in errors
    offered = receiver.offered_span_ids
    assert dropped(jobs, "refused") == (
        receiver.attempts["traces"] if fault == "partial" else len(offered)
    )
    assert len(set(offered)) == len(offered) > 16 and spool_files(jobs) == []
    assert receiver.headers[0]["authorization"] == "Bearer hunter2"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_oversize_requests_are_split(jobs, receivers, protocol):
    receiver = receivers(protocol, max_bytes=6000).start()
    job = jobs.start(ON_COMMAND, env=receiver.env)
    assert command(job, 40, size=2000) and not command(job, 1, size=7000)
    jobs.finish(job)
    assert (
        len(set(receiver.span_ids())) == len(receiver.span_ids()) == 43
        and dropped(jobs, "refused") == 1
    )


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_traces_only_backend(jobs, receivers, protocol):
    receiver = receivers(protocol, signals=["traces"]).start()
    job = jobs.start(ON_COMMAND, env=receiver.env)
    assert all(command(job, 1) for _ in range(4))
    (line,) = jobs.finish(job).stderr.splitlines()
    assert "takes no metrics" in line and spool_files(jobs) == []
    assert 2 <= receiver.attempts["metrics"] < 5  # at the first flush, and again at the end


def test_a_burst_in_a_live_job_arrives_or_is_counted(jobs, receivers):
    receiver = receivers().start()
    job = jobs.start(ON_COMMAND, env={**receiver.env, "TORCH_OTEL_OUTPUT_DIR": None})
    command(job, 200_000, timeout=300)
    jobs.finish(job)
    ids = receiver.span_ids()
    receiver.received = [pair for pair in receiver.received if pair[0] == "metrics"]
    assert (
        len(set(ids)) == len(ids) == 200_002 - spans.total(receiver.requests, "torch_otel.dropped")
    )


@pytest.mark.slow
def test_a_burst_through_import_loses_nothing(jobs, receiver):
    (jobs.folder / "big.json").write_text(
        document([event("cpu_op", "op", 1 + 2 * n, 1) for n in range(200_000)])
    )
    jobs.cli(
        "import", "big.json", "--max-spans", 0, env={**receiver.env, "TORCH_OTEL_OUTPUT_DIR": None}
    )
    assert len(set(receiver.span_ids())) == len(receiver.span_ids()) == 200_001


def test_a_full_spool_counts_what_it_drops(jobs, receivers):
    receiver = receivers()
    job = jobs.start(ON_COMMAND, env={**receiver.env, "TORCH_OTEL_SPOOL_MB": "1"})
    command(job, 3000, size=1000, timeout=0)
    wait_for(lambda: "full" in read_line(job.stderr))
    receiver.start()
    command(job, 0)
    jobs.finish(job)
    assert 0 < dropped(jobs, "spool_full") == 3003 - len(receiver.span_ids())


def test_the_spool_keeps_important_requests_longest(tmp_path):
    losses = []
    spool = Spool(
        str(tmp_path / "spool"), 30_000, lambda *loss: losses.append(loss), lambda _: None
    )
    for items, important in enumerate([True, False, False, False, True], 1):
        spool.put("traces", bytes(10_000), items, important)
    assert [batch.items for batch in spool.waiting()] == [1, 4, 5]
    assert losses == [("spool_full", "traces", 2), ("spool_full", "traces", 3)]
    assert sum(file.stat().st_size for file in (tmp_path / "spool").iterdir()) == 30_000


def test_unwritable_folders_do_not_stop_delivery(jobs, receivers):
    receiver = receivers().start()
    variables = {"TORCH_OTEL_OUTPUT_DIR": "/proc/none", "TORCH_OTEL_SPOOL_DIR": "/proc/none"}
    job = jobs.start(ON_COMMAND, env={**receiver.env, **variables})
    assert [command(job, 9), command(job, 9)] == [False, False]
    lines = our_lines(jobs.finish(job).stderr)
    assert sum("cannot write" in line for line in lines) == 2
    assert (
        len(receiver.spans)
        == spans.total(
            receiver.requests, "torch_otel.dropped", {"reason": "disk_error", "signal": "traces"}
        )
        == 21
    )


def test_a_disk_that_fills_leaves_whole_lines(jobs):
    job = jobs.start(ON_COMMAND)
    assert command(job, 1)
    couriers_of(job.pid)[0].rlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    assert not command(job, 50, size=8000)  # each write stops in the middle of its line
    jobs.finish(job)
    assert dropped(jobs, "disk_error") == 54 - len(jobs.spans) > 0
    assert {file.read_bytes()[-1:] for file in jobs.runs.rglob("*.jsonl")} <= {b"", b"\n"}


# At some of these sizes, the last count of what was dropped pushes out a file of spans itself.
@pytest.mark.parametrize("megabytes", [n / 100 for n in range(18, 26)])
def test_a_run_folder_is_bounded_and_keeps_its_end(jobs, megabytes):
    job = jobs.start(ON_COMMAND, env={"TORCH_OTEL_OUTPUT_MB": str(megabytes)})
    for _ in range(12):
        command(job, 30, size=1000)
    jobs.finish(job)
    assert sum(file.stat().st_size for file in jobs.runs.rglob("*.jsonl")) <= megabytes * 2**20
    assert dropped(jobs, "run_folder_full") == 12 * 31 + 1 - len(jobs.spans) > 0
    assert jobs.spans.named("torch.step")[-1]["torch.step.number"] == 11


def test_send_delivers_a_run_folder_less_only_its_torn_line(jobs, receiver):
    job = jobs.start(ON_COMMAND)
    assert command(job, 3) and command(job, 3)
    jobs.finish(job)
    written, file = jobs.spans, next(jobs.runs.rglob("traces*"))
    file.write_bytes(file.read_bytes() + file.read_bytes()[:100])
    assert "1 torn" in jobs.cli("report").stderr
    assert "1 torn" in jobs.cli("send", jobs.runs, env=receiver.env).stderr
    assert receiver.spans == written and spans.total(receiver.requests, "torch.step.duration") == 2
    file.rename(file.with_name("traces.v2.jsonl"))
    assert "newer torch-otel" in jobs.cli("report", status=2).stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_mutual_tls_compression_and_an_endpoint_for_each_signal(jobs, receivers, protocol):
    tls = (jobs.folder / "cert.pem", jobs.folder / "key.pem")
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-out",
        tls[0],
        "-keyout",
        tls[1],
    ]
    subprocess.run([*request, *subject], check=True, capture_output=True, timeout=TIMEOUT)
    secure, for_metrics = receivers(protocol, tls).start(), receivers().start()
    settings = {
        "CERTIFICATE": str(tls[0]),
        "CLIENT_CERTIFICATE": str(tls[0]),
        "CLIENT_KEY": str(tls[1]),
        "COMPRESSION": "gzip",
        "METRICS_ENDPOINT": f"{for_metrics.url.replace('//', '//me:hunter2@')}/own/metrics?key=hunter2",
        "METRICS_PROTOCOL": "http/protobuf",
    }
    variables = {**secure.env, **{f"OTEL_EXPORTER_OTLP_{k}": v for k, v in settings.items()}}
    job = jobs.start(ON_COMMAND, env=variables)
    assert command(job, 2)
    jobs.finish(job)
    assert len(secure.spans) == 4 and secure.attempts["metrics"] == 0
    assert (for_metrics.headers[0]["path"], for_metrics.headers[0]["content-encoding"]) == (
        "/own/metrics?key=hunter2",
        "gzip",
    )
    result = jobs.cli(
        "doctor",
        env={
            **variables,
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": None,
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": None,
        },
        status=1,
    )
    assert "FAIL  traces" in result.stdout and "ok    metrics" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr
