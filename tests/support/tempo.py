"""A stand-in for Tempo's query API, with Tempo's default limits. No build of Tempo is at hand.

Its answers are protobuf messages with the fields of Tempo's `pkg/tempopb/tempo.proto`, written as
JSON by protobuf's own rules. It answers from the spans that a `Receiver` has got.
"""

import collections
import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from opentelemetry.proto.trace.v1 import trace_pb2

from .receiver import MESSAGES

MAX_ATTRIBUTE_BYTES, MAX_BYTES_PER_TRACE, MAX_SEARCH_HOURS, DEFAULT_LIMIT = 2048, 5_000_000, 168, 20
_RESOURCE_SPANS = "*.opentelemetry.proto.trace.v1.ResourceSpans"
_FIELDS = {  # by number; a star marks a repeated field
    "Trace": {1: ("resourceSpans", _RESOURCE_SPANS)},
    "TraceOfFirstApi": {1: ("batches", _RESOURCE_SPANS)},
    "TraceByIDResponse": {
        1: ("trace", "Trace"),
        3: ("status", "PartialStatus"),
        4: ("message", "string"),
    },
    "TraceSearchMetadata": {
        1: ("traceID", "string"),
        3: ("rootTraceName", "string"),
        4: ("startTimeUnixNano", "uint64"),
    },
    "SearchMetrics": {
        2: ("inspectedBytes", "uint64"),
        4: ("completedJobs", "uint32"),
        5: ("totalJobs", "uint32"),
    },
    "SearchResponse": {1: ("traces", "*TraceSearchMetadata"), 2: ("metrics", "SearchMetrics")},
}


def _declare():
    file = descriptor_pb2.FileDescriptorProto(
        name="tempo.proto", package="tempopb", syntax="proto3"
    )
    file.dependency.append(trace_pb2.DESCRIPTOR.name)
    statuses = [{"name": "COMPLETE", "number": 0}, {"name": "PARTIAL", "number": 1}]
    file.enum_type.add(name="PartialStatus", value=statuses)
    for message, fields in _FIELDS.items():
        declared = file.message_type.add(name=message)
        for number, (name, kind) in fields.items():
            label = "LABEL_REPEATED" if kind.startswith("*") else "LABEL_OPTIONAL"
            typed = (
                {"type": f"TYPE_{kind.upper()}"}
                if kind.islower()
                else {"type_name": kind.lstrip("*")}
            )
            declared.field.add(name=name, number=number, label=label, **typed)
    types = (
        descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).message_types_by_name
    )
    return {name: message_factory.GetMessageClass(types[name]) for name in _FIELDS}


_MESSAGES = _declare()


class Tempo:
    def __init__(self, receiver, authorization=None):
        self._receiver, self._authorization = receiver, authorization
        self.has_second_api, self.finishes_searches = True, True
        self.most_bytes, self.most_hours = MAX_BYTES_PER_TRACE, MAX_SEARCH_HOURS
        self.most_results = 256 * 1024
        self._traces, self._taken, self._lock = collections.defaultdict(list), 0, threading.Lock()

    def _stored(self):
        """By trace id, one `ResourceSpans` for each span."""
        with self._lock:
            new = self._receiver.received[self._taken :]
            self._taken += len(new)
            requests = (
                MESSAGES[signal].FromString(body) for signal, body in new if signal == "traces"
            )
            for group in (group for request in requests for group in request.resource_spans):
                for span in (span for scope in group.scope_spans for span in scope.spans):
                    for value in (
                        pair.value for pair in span.attributes if pair.value.string_value
                    ):
                        value.string_value = value.string_value[:MAX_ATTRIBUTE_BYTES]
                    one = trace_pb2.ResourceSpans(
                        resource=group.resource, scope_spans=[{"spans": [span]}]
                    )
                    self._traces[span.trace_id.hex()].append(one)
            return dict(self._traces)

    def _search(self, q, start, end, limit=DEFAULT_LIMIT):
        if not 0 < int(end) - int(start) <= self.most_hours * 3600:
            return 400, f"range specified by start and end exceeds {self.most_hours}h0m0s"
        if int(limit) > self.most_results:
            return 400, f"limit {limit} exceeds max limit {self.most_results}"
        terms = [
            re.fullmatch(r'(name|span\.[\w.]+) = (".*")', term) for term in q[2:-2].split(" && ")
        ]
        wanted, found = {term[1]: json.loads(term[2]) for term in terms}, []
        for trace_id, groups in self._stored().items():
            for span in (group.scope_spans[0].spans[0] for group in groups):
                values = {f"span.{pair.key}": pair.value.string_value for pair in span.attributes}
                is_in_time = int(start) <= span.start_time_unix_nano / 1e9 <= int(end)
                if is_in_time and wanted.items() <= {"name": span.name, **values}.items():
                    found.append({"traceID": trace_id.lstrip("0"), "rootTraceName": span.name})
                    break
        jobs = {
            "completedJobs": 2 if self.finishes_searches else 1,
            "totalJobs": 2,
            "inspectedBytes": 9,
        }
        return 200, _MESSAGES["SearchResponse"](traces=found[: int(limit)], metrics=jobs)

    def _answer(self, path, query):
        if path == "/api/search":
            return self._search(**query)
        folder, _, trace_id = path.rpartition("/")
        groups = self._stored().get(trace_id, [])
        if folder == "/api/v2/traces" and self.has_second_api:
            is_whole = sum(group.ByteSize() for group in groups) <= self.most_bytes
            trace = {"resourceSpans": groups if is_whole else groups[:1]}
            return 200, _MESSAGES["TraceByIDResponse"](trace=trace, status=int(not is_whole))
        if folder == "/api/traces" and groups:
            return 200, _MESSAGES["TraceOfFirstApi"](batches=groups)
        return 404, "404 page not found"

    @contextlib.contextmanager
    def serving(self):
        tempo = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url, status, reply = urlsplit(self.path), 401, "no"
                if self.headers["authorization"] == tempo._authorization:
                    status, reply = tempo._answer(url.path, dict(parse_qsl(url.query)))
                body = (
                    reply
                    if isinstance(reply, str)
                    else json_format.MessageToJson(reply, indent=None)
                )
                self.send_response(status)
                self.send_header("content-length", str(len(body.encode())))
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()
