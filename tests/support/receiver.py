"""A real OTLP receiver on loopback, over HTTP or gRPC, that can be told to misbehave."""

import base64
import collections
import gzip
import json
import socket
import ssl
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.protobuf.json_format import MessageToDict
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from . import spans

MESSAGES = {
    "traces": traces.ExportTraceServiceRequest,
    "metrics": metrics.ExportMetricsServiceRequest,
    "logs": logs.ExportLogsServiceRequest,
}
SERVICES = {"traces": "trace.v1.Trace", "metrics": "metrics.v1.Metrics", "logs": "logs.v1.Logs"}
FOR_BACKENDS = ("torch.summary", "torch.run", "torch.finding", "torch.stall")
GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.UNIMPLEMENTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def _hex_ids(node):
    if isinstance(node, list):
        return [_hex_ids(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        k: base64.b64decode(v).hex() if k.endswith("Id") else _hex_ids(v) for k, v in node.items()
    }


def _spans_in(bodies):
    requests = (MESSAGES[signal].FromString(body) for signal, body in bodies if signal == "traces")
    groups = (group for request in requests for group in request.resource_spans)
    return (span for group in groups for scope in group.scope_spans for span in scope.spans)


class Receiver:
    """`fault` is None, an HTTP status, "hang", "reset" or "partial"."""

    def __init__(
        self, protocol="http/protobuf", tls=None, max_bytes=4 << 20, signals=tuple(MESSAGES)
    ):
        self.protocol, self.port, self.fault = protocol, free_port(), None
        self.received, self.headers, self.attempts = [], [], collections.Counter()
        self.url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self.port}"
        self._offered = []
        self._tls, self._max_bytes, self._signals = tls, max_bytes, signals
        self._server, self._decoded, self._decoding = None, [], threading.Lock()
        self.retry_delay, self.reply = 0, b""  # gRPC's RetryInfo, and the body of a 200

    @property
    def env(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }

    @property
    def requests(self):
        with self._decoding:
            for signal, body in self.received[len(self._decoded) :]:
                if self.protocol == "http/json":
                    self._decoded.append(json.loads(body))
                else:
                    message = MESSAGES[signal].FromString(body)
                    self._decoded.append(
                        _hex_ids(MessageToDict(message, use_integers_for_enums=True))
                    )
        return self._decoded

    @property
    def every_span(self):
        return spans.from_requests(self.requests)

    @property
    def spans(self):
        """Those that a run folder has too."""
        return spans.Spans(span for span in self.every_span if span.kind not in FOR_BACKENDS)

    @property
    def logs(self):
        return [record for _, record in spans.items(self.requests, "Logs", "logRecords")]

    def span_ids(self):
        """Quick enough for a burst."""
        spans = _spans_in(self.received)
        return [span.span_id for span in spans if span.name.partition(" ")[0] not in FOR_BACKENDS]

    @property
    def offered_span_ids(self):
        """Of every request, whether it was taken or not."""
        return [span.span_id for span in _spans_in(self._offered)]

    def _answer(self, signal, body, headers):
        self.attempts[signal] += 1
        self.headers.append(headers)
        self._offered.append((signal, body))
        if self.fault == "hang":
            while self.fault == "hang" and self._server:
                time.sleep(0.05)
            return "reset", b""
        if signal not in self._signals:
            return 404, b"not found"
        if self.fault == "partial" and signal == "traces":
            partial = {"rejected_spans": 1, "error_message": "one span is too old"}
            return 200, traces.ExportTraceServiceResponse(
                partial_success=partial
            ).SerializeToString()
        if self.fault and self.fault != "partial" and (signal == "traces" or self.fault != 400):
            return self.fault, f"no: {headers.get('authorization')}".encode()
        if len(body) > self._max_bytes:
            return 413, b""
        self.received.append((signal, body))
        return 200, self.reply

    def start(self):
        self._server = self._start_grpc() if self.protocol == "grpc" else self._start_http()
        return self

    def stop(self):
        server, self._server = self._server, None
        if server and self.protocol == "grpc":
            server.stop(0).wait(60)
        elif server:
            server.shutdown()
            server.server_close()

    def _start_http(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                headers = {"path": self.path, **{k.lower(): v for k, v in self.headers.items()}}
                status, reply = answer(
                    self.path.partition("?")[0].rpartition("/")[2], body, headers
                )
                if status == "reset":
                    self.connection.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                    return
                self.send_response(status)
                self.send_header("content-length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self._tls[0])
            context.load_cert_chain(*self._tls)
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return server

    def _start_grpc(self):
        def handler(signal):
            def export(body, context):
                status, reply = self._answer(signal, body, dict(context.invocation_metadata()))
                if status == 429 and self.retry_delay is not None:
                    info = error_details_pb2.RetryInfo(retry_delay={"seconds": self.retry_delay})
                    details = status_pb2.Status(code=8)
                    details.details.add().Pack(info)
                    trailer = ("grpc-status-details-bin", details.SerializeToString())
                    context.set_trailing_metadata([trailer])
                if status != 200:
                    context.abort(
                        GRPC_CODES.get(status, grpc.StatusCode.UNAVAILABLE), reply.decode()
                    )
                return reply

            return grpc.method_handlers_generic_handler(
                f"opentelemetry.proto.collector.{SERVICES[signal]}Service",
                {"Export": grpc.unary_unary_rpc_method_handler(export)},
            )

        options = [("grpc.max_receive_message_length", self._max_bytes)]
        server = grpc.server(ThreadPoolExecutor(16), list(map(handler, MESSAGES)), options=options)
        if self._tls:
            certificate, key = (path.read_bytes() for path in self._tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
            server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        else:
            server.add_insecure_port(f"127.0.0.1:{self.port}")
        server.start()
        return server
