"""Finds out where an app's own tracer provider sends its spans, so that our courier can go there too.

The SDK has no public way to ask. These attributes are those of its versions 1.30 to 1.46.
"""

import sys
from typing import Any

from torch_otel_exporters import settings
from torch_otel_exporters.env import Environment
from torch_otel_exporters.records import TRACES, Attributes
from torch_otel_exporters.settings import Endpoint

from ... import schema

_STOCK_EXPORTERS = {
    "opentelemetry.exporter.otlp.proto.grpc.trace_exporter": settings.GRPC,
    "opentelemetry.exporter.otlp.proto.http.trace_exporter": settings.HTTP_PROTOBUF,
}
_SET_FOR_EACH_REQUEST = ("content-type", "content-encoding", "user-agent")


def _processors(provider: Any) -> tuple[Any, ...]:
    return tuple(getattr(getattr(provider, "_active_span_processor", None), "_span_processors", ()))


def courier_processor(provider: Any) -> Any:
    module = sys.modules.get("torch_otel_exporters.processor")
    ours = (
        p for p in _processors(provider) if module and isinstance(p, module.CourierSpanProcessor)
    )
    return next(ours, None)


def endpoints(provider: Any, environment: Environment) -> dict[str, Endpoint]:
    """Those of its first OTLP exporter. The standard variables give whatever that does not."""
    if processor := courier_processor(provider):
        return dict(processor.config.endpoints)
    for exporter in (getattr(p, "span_exporter", None) for p in _processors(provider)):
        protocol = _STOCK_EXPORTERS.get(type(exporter).__module__)
        if protocol and (url := getattr(exporter, "_endpoint", None)):
            return _like(exporter, str(url), protocol, environment)
    return settings.resolve_endpoints(None, None, environment)


def _like(exporter: Any, url: str, protocol: str, environment: Environment) -> dict[str, Endpoint]:
    if protocol == settings.GRPC and "://" not in url:
        url = f"{'http' if getattr(exporter, '_insecure', False) else 'https'}://{url}"
    headers = getattr(exporter, "_headers", None) or getattr(
        vars(exporter).get("_client"), "_headers", ()
    )
    pairs = ((str(key).lower(), str(value)) for key, value in dict(headers).items())
    kept = tuple(pair for pair in pairs if pair[0] not in _SET_FOR_EACH_REQUEST)
    found = settings.resolve_endpoints(url, protocol, environment)
    found = {signal: endpoint._replace(headers=kept) for signal, endpoint in found.items()}
    by_variables = settings.resolve_endpoints(None, None, environment)
    return found | by_variables | {TRACES: found[TRACES]._replace(url=url)}


def samples_nothing(provider: Any) -> bool:
    sampling = sys.modules.get("opentelemetry.sdk.trace.sampling")
    return sampling is not None and getattr(provider, "sampler", None) is sampling.ALWAYS_OFF


def resource(provider: Any, given: Attributes) -> Attributes:
    """What it says of the service, over what the user has given to us.

    What it says of the process is left out, since that may date from before a fork.
    """
    attributes = getattr(getattr(provider, "resource", None), "attributes", {})
    return given | {
        key: value
        for key, value in attributes.items()
        if not key.startswith(("telemetry.sdk.", "process.", "torch.", schema.INSTANCE))
        and not (key in given and str(value).startswith("unknown_service"))
    }
