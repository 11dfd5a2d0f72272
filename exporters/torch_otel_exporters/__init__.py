"""Delivery of OpenTelemetry data that outlives the job and the network.

Nothing here knows about torch. See `CourierSpanProcessor` for use with any SDK provider.
"""

from . import standard_library

TYPE_CHECKING = False  # importing `typing` here could load a module of the program's
if TYPE_CHECKING:
    from .processor import CourierSpanProcessor, IndependentIdGenerator

__all__ = ["CourierSpanProcessor", "IndependentIdGenerator"]


def __getattr__(name: str) -> object:
    # Both names need the SDK, which a job that only talks to the courier never loads.
    if name in __all__:
        with standard_library.preferred():
            from . import processor

        return getattr(processor, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
