"""Real backends, each bound to loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import urllib.request

import pytest

from . import spans
from .receiver import free_port, wait_for

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
_JAEGER_ADDRESSES = (
    "collector.zipkin.host-port collector.grpc-server.host-port collector.http-server.host-port "
    "query.grpc-server.host-port query.http-server.host-port admin.http.host-port http-server.host-port "
    "processor.jaeger-binary.server-host-port processor.jaeger-compact.server-host-port "
    "processor.zipkin-compact.server-host-port"
)


def program(name):
    return shutil.which(name) or pytest.fail(
        f"{name} is not on PATH; `./nox -s backends` installs it"
    )


def fetch(url, body=None):
    """The JSON at a URL, or None while it is not there."""
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), {"content-type": "application/json"}
    )
    with contextlib.suppress(OSError), _open(request, timeout=30) as response:
        return json.loads(response.read() or "true")
    return None


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(30)
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(command, ports, **variables):
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(
        command, env={**os.environ, **variables}, start_new_session=True, **quiet
    )
    try:
        wait_for(lambda: all(map(is_listening, ports)), 180)
        yield
    finally:
        os.killpg(process.pid, 9)
        process.wait(60)


@contextlib.contextmanager
def old_jaeger():
    """Jaeger 1.31, which predates OTLP. Gives its query URL, and a way to pass it spans."""
    ports = {name: free_port() for name in _JAEGER_ADDRESSES.split()}
    ports["reporter.grpc.host-port"] = ports["collector.grpc-server.host-port"]
    flags = [f"--{name}=127.0.0.1:{port}" for name, port in ports.items()]
    zipkin, query = ports["collector.zipkin.host-port"], ports["query.http-server.host-port"]
    command = [program("jaeger-all-in-one"), "--collector.queue-size=200000", *flags]
    with serving(command, [zipkin, query], JAEGER_DISABLED="true"):
        yield (
            f"http://127.0.0.1:{query}",
            lambda spans: fetch(
                f"http://127.0.0.1:{zipkin}/api/v2/spans", [_to_zipkin(s) for s in spans]
            ),
        )


@contextlib.contextmanager
def jaeger_behind(receiver):
    """Gives the query URL of a Jaeger that gets every span which the receiver gets."""
    is_over = threading.Event()

    def pass_on(relay):
        passed = 0
        while not is_over.wait(0.1):
            new = receiver.requests[passed:]
            passed += len(new)
            if found := spans.from_requests(new):
                relay(found)

    with old_jaeger() as (query, relay):
        threading.Thread(target=pass_on, args=[relay], daemon=True).start()
        try:
            yield query
        finally:
            is_over.set()


def _to_zipkin(span):
    tags = {k: v if isinstance(v, str) else json.dumps(v) for k, v in span.attributes.items()}
    return {
        "traceId": span.trace,
        "id": span.id,
        **({"parentId": span.parent} if span.parent else {}),
        "name": span.name,
        "timestamp": span.start // 1000,
        "duration": max(1, (span.end - span.start) // 1000),
        "localEndpoint": {"serviceName": span.resource["service.name"]},
        "tags": tags if span.error is None else {**tags, "error": span.error},
        "annotations": [
            {"timestamp": span.start // 1000, "value": f"{n} {a}"} for n, a in span.events
        ],
    }


def chromium(folder, *arguments):
    browser = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if browser is None:
        pytest.skip("needs Chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        f"--user-data-dir={folder}/browser",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    return subprocess.run(
        [browser, *flags, *arguments], capture_output=True, text=True, timeout=200
    ).stdout
