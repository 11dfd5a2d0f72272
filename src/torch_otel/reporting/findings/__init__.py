"""What went wrong in a run, or cost time, in plain words and costliest first.

To add a kind of finding, write a `Finder` in a file of its own and put it in `FINDERS`.
"""

from collections.abc import Callable, Iterable

from .. import summary
from ..run import Run
from .cache_misses import find_cache_misses
from .call_overhead import find_call_overhead
from .common import Finding
from .compile_waits import find_compile_waits
from .cuda_graphs import find_cuda_graphs
from .divergence import find_different_graphs, find_unequal_compiles
from .dropped_telemetry import find_dropped_telemetry
from .eager_fallback import find_eager_fallbacks
from .gpu_profile import find_exposed_communication, find_gpu_idle, find_top_kernels
from .graph_breaks import find_graph_breaks
from .hangs import find_hangs
from .interruptions import find_interruptions
from .lasting_costs import find_anomaly_mode, find_lasting_costs
from .memory import find_memory_growth
from .no_graph import find_no_graph, find_not_compiled
from .profiled_compiles import find_profiled_compiles
from .rank_stalls import find_rank_stalls
from .recompiles import find_recompiles
from .slow_compiles import find_slow_compiles
from .slow_startup import find_slow_startup
from .slow_steps import find_slow_steps
from .stale_code import find_stale_code
from .stuck_requests import find_stuck_requests
from .triton_compiles import find_triton_compiles
from .uneven_work import find_uneven_work

Finder = Callable[[Run], Iterable[Finding]]

# Findings of equal cost are reported in this order.
FINDERS: list[Finder] = [
    find_hangs,
    find_stuck_requests,
    find_rank_stalls,
    find_slow_steps,
    find_uneven_work,
    find_lasting_costs,
    find_anomaly_mode,
    find_slow_startup,
    find_memory_growth,
    find_recompiles,
    find_eager_fallbacks,
    find_no_graph,
    find_not_compiled,
    find_slow_compiles,
    find_triton_compiles,
    find_cuda_graphs,
    find_gpu_idle,
    find_exposed_communication,
    find_top_kernels,
    find_compile_waits,
    find_profiled_compiles,
    find_graph_breaks,
    find_call_overhead,
    find_cache_misses,
    find_stale_code,
    find_dropped_telemetry,
    find_unequal_compiles,
    find_different_graphs,
    find_interruptions,
]


_LEAST_SECONDS, _LEAST_SHARE = 0.01, 0.005
# These cost all that was still to come, so they are told first, and a cause before the death.
# The time of the top kernels is not lost, so they are told last.
_PLACES = {
    "hang": 0,
    "collective_mismatch": 0,
    "interrupted": 1,
    "out_of_memory": 1,
    "memory_growth": 1,
    "top_kernels": 3,
}


def _is_repeated(finding: Finding, found: list[Finding]) -> bool:
    """One cause is one finding, so this one is left out if another already tells of its cause."""
    if finding.kind == "recompiles":
        return finding.spans <= {span for f in found if f.kind == "rank_stall" for span in f.spans}
    if finding.kind in ("steady_cost", "slowdown") and finding.rank is not None:
        stragglers = (f for f in found if f.kind == "straggler" and f.rank == finding.rank)
        line = finding.details["location"]
        return any(
            f.seconds > finding.seconds / 2 or (line and f.details["location"] == line)
            for f in stragglers
        )
    if finding.kind == "eager_fallback" and finding.details.get("outcome") == "skipped":
        return any(f.kind == "graph_breaks" and finding.spans <= f.spans for f in found)
    if finding.kind in (
        "guard_overhead",
        "pregraph_overhead",
    ):  # each piece of a graph has a lookup
        return any(f.kind == "graph_breaks" and f.seconds > 2 * finding.seconds for f in found)
    if finding.kind == "hang" and finding.details.get("reason") == "request":
        whole = (f.details for f in found if f.kind == "hang" and f.details["reason"] != "request")
        return any(details["location"] == finding.details["location"] for details in whole)
    if finding.kind == "memory_growth":
        return any(f.kind == "out_of_memory" and f.details["bytes_per_step"] for f in found)
    if finding.kind == "no_graph":
        return any(
            other.kind in ("eager_fallback", "compile_failed", "not_compiled") for other in found
        )
    if finding.kind == "rank_divergence" and finding.spans:
        causes = (f for f in found if f.kind in ("rank_stall", "recompiles", "eager_fallback"))
        return any(finding.spans & other.spans for other in causes)
    return False


def find(run: Run, warn: Callable[[str], object]) -> list[Finding]:
    """Every finder's findings. One that raises is named in a warning, and the others still run."""
    found: list[Finding] = []
    for finder in FINDERS:
        try:
            found.extend(finder(run))
        except Exception as error:
            warn(f"findings may be missing, because {finder.__name__} failed: {error!r}")
    floor = max(_LEAST_SECONDS, _LEAST_SHARE * summary.working_seconds(run))
    found = [finding for finding in found if not _is_repeated(finding, found)]
    found = [finding for finding in found if finding.seconds >= floor or not finding.needs_floor]
    return sorted(found, key=lambda finding: (_PLACES.get(finding.kind, 2), -finding.seconds))
