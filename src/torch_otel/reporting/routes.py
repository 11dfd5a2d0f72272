"""A server's requests by route, over all of its processes."""

import collections
from typing import Any

from .. import schema
from .run import Run
from .step_series import weighted_quantile


def durations(run: Run) -> dict[str, list[tuple[float, float]]]:
    """For each route, seconds that are good to 1%, with the number of requests that took them."""
    found: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    for process in run.processes:
        for (route, bucket), count in process.routes.items():
            found[route].append((schema.ROUTE_BUCKET_RATIO**bucket / 1e9, count))
    return found


def are_all_steps_requests(run: Run) -> bool:
    """The counts by route cannot tell, as they lack a running or stopped server's last second."""
    steps = (step for process in run.processes for step in process.steps.values())
    return any(process.routes for process in run.processes) and all(step.route for step in steps)


def by_route(run: Run) -> list[dict[str, Any]]:
    """The route with the most time is first."""
    return [
        {
            "route": route,
            "steps": sum(count for _, count in pairs),
            "p50": weighted_quantile(pairs, 0.5),
            "p99": weighted_quantile(pairs, 0.99),
        }
        for route, pairs in sorted(
            durations(run).items(), key=lambda item: -sum(s * n for s, n in item[1])
        )
    ]
