"""torch.compile on your OpenTelemetry traces."""

from torch_otel_exporters import standard_library as _standard_library

with _standard_library.preferred():
    from .api import compilations, flush, instrument, mark_warm, trace_handler, uninstrument
    from .compilation import CacheLookup, Compilation, GraphBreak
    from .notebook import report
    from .scopes import profile, span, step

__all__ = [
    "CacheLookup",
    "Compilation",
    "GraphBreak",
    "compilations",
    "flush",
    "instrument",
    "mark_warm",
    "profile",
    "report",
    "span",
    "step",
    "trace_handler",
    "uninstrument",
]
