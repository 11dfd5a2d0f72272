"""Turns running totals into the change since the last request, for stores that take only that."""

from typing import Any

_DELTA, _CUMULATIVE = 1, 2
Sent = dict[str, dict[str, Any]]  # the last point of each series


def to_deltas(request: dict[str, Any], sent: Sent) -> None:
    """Changes an OTLP JSON request of metrics in place, and brings `sent` up to date."""
    for group in request.get("resourceMetrics", ()):
        resource = group.get("resource", {}).get("attributes", ())
        # Other attributes, such as the rank, can be learnt while the totals go on.
        process = [
            pair for pair in resource if pair.get("key") == "service.instance.id"
        ] or resource
        scopes = group.get("scopeMetrics", ())
        for metric in (metric for scope in scopes for metric in scope.get("metrics", ())):
            data = metric.get("sum") or metric.get("histogram") or {}
            if data.get("aggregationTemporality") != _CUMULATIVE:
                continue
            data["aggregationTemporality"] = _DELTA
            for point in data.get("dataPoints", ()):
                labels, start = point.get("attributes"), point.get("startTimeUnixNano")
                key = repr((process, metric["name"], labels, start))
                earlier, sent[key] = sent.get(key), dict(point)
                if earlier:
                    _subtract(point, earlier)


def _subtract(point: dict[str, Any], earlier: dict[str, Any]) -> None:
    point["startTimeUnixNano"] = earlier["timeUnixNano"]
    for name in point.keys() & {"asInt", "count"}:
        point[name] = str(int(point[name]) - int(earlier.get(name, 0)))
    for name in point.keys() & {"asDouble", "sum"}:
        point[name] -= earlier.get(name) or int(earlier.get("asInt", 0))
    if "bucketCounts" in point:
        pairs = zip(point["bucketCounts"], earlier["bucketCounts"], strict=True)
        point["bucketCounts"] = [str(int(now) - int(then)) for now, then in pairs]
        point.pop("min", None)  # it is of all time, not of this interval
