"""One plain form for spans, wherever they were read from."""

import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    attributes: dict
    events: list = field(default_factory=list)
    links: list = field(default_factory=list)
    error: str | None = None
    resource: dict = field(default_factory=dict)

    @property
    def kind(self):
        return self.name.partition(" ")[0]

    def __getitem__(self, key):
        return self.attributes[key]

    def get(self, key, default=None):
        return self.attributes.get(key, default)

    def events_named(self, name):
        return [attributes for event, attributes in self.events if event == name]


class Spans(list):
    def named(self, name):
        return Spans(span for span in self if name in (span.name, span.kind))

    def one(self, name):
        (span,) = self.named(name)
        return span

    def having(self, key, value):
        return Spans(span for span in self if span.get(key) == value)

    def values(self, key):
        return [span.get(key) for span in self]

    def parent_of(self, span):
        return next((other for other in self if other.id == span.parent), None)

    def children(self, parent):
        return Spans(span for span in self if span.parent == parent.id)

    def ancestors(self, span):
        by_id, found = {other.id: other for other in self}, []
        while span := by_id.get(span.parent):
            found.append(span)
        return found

    def orphans(self):
        known = {(span.trace, span.id) for span in self}
        return [span for span in self if span.parent and (span.trace, span.parent) not in known]

    def tree(self, keep=lambda span: True):
        """Names, indented under their nearest kept ancestor. Torch's compile steps are left out."""
        known, children = {span.id for span in self}, {}
        for span in self:
            children.setdefault(span.parent if span.parent in known else "", []).append(span)

        def lines(parent, depth, in_compile):
            for span in children.get(parent, ()):
                shown = keep(span) and (not in_compile or span.name.startswith("torch."))
                if shown:
                    yield "  " * depth + span.name
                yield from lines(span.id, depth + shown, in_compile or span.kind == "torch.compile")

        return "\n".join(lines("", 0, False))


def in_order(spans):
    return Spans(sorted(spans, key=lambda span: (span.start, -span.end)))


def _value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in content.get("values", ())]
    return int(content) if kind == "intValue" else content


def attributes_of(item):
    return {pair["key"]: _value(pair["value"]) for pair in item.get("attributes", ())}


def items(requests, signal, key):
    for request in requests:
        for group in request.get(f"resource{signal}", ()):
            resource = attributes_of(group["resource"])
            for scope in group[f"scope{signal}"]:
                yield from ((resource, item) for item in scope.get(key, ()))


def from_requests(requests):
    return in_order(
        Span(
            span.get("name", ""),
            span["traceId"],
            span["spanId"],
            span.get("parentSpanId", ""),
            int(span.get("startTimeUnixNano", 0)),
            int(span.get("endTimeUnixNano", 0)),
            attributes_of(span),
            [(event["name"], attributes_of(event)) for event in span.get("events", ())],
            [(link["traceId"], link["spanId"]) for link in span.get("links", ())],
            span["status"].get("message", "") if span.get("status", {}).get("code") == 2 else None,
            resource,
        )
        for resource, span in items(requests, "Spans", "spans")
    )


def from_sdk(spans):
    def plain(attributes):
        return {k: list(v) if isinstance(v, tuple) else v for k, v in attributes.items()}

    return in_order(
        Span(
            span.name,
            f"{span.context.trace_id:032x}",
            f"{span.context.span_id:016x}",
            f"{span.parent.span_id:016x}" if span.parent else "",
            span.start_time,
            span.end_time,
            plain(span.attributes),
            [(event.name, plain(event.attributes)) for event in span.events],
            [(f"{k.context.trace_id:032x}", f"{k.context.span_id:016x}") for k in span.links],
            None if span.status.is_ok else span.status.description or "",
            dict(span.resource.attributes),
        )
        for span in spans
    )


def requests_in(folder):
    files = sorted(Path(folder).rglob("*.jsonl"))
    # What follows the last newline is a line that the courier is still writing.
    return [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]


def from_folder(folder):
    return from_requests(requests_in(folder))


def total(requests, name, labels=None):
    """A counter's latest total, or a histogram's count, over the points that have these labels."""
    latest = {}
    for resource, metric in items(requests, "Metrics", "metrics"):
        if metric["name"] == name:
            data = metric.get("sum") or metric.get("histogram") or metric["gauge"]
            for point in data["dataPoints"]:
                own = attributes_of(point)
                if (labels or {}).items() <= own.items():
                    key = (
                        resource.get("service.instance.id"),
                        point.get("startTimeUnixNano"),
                        str(own),
                    )
                    latest[key] = float(
                        point.get("asInt", point.get("count", point.get("asDouble", 0)))
                    )
    return sum(latest.values())
