"""The autoscaling policy. Ray Serve's controller runs it, and applies the bounds and the delays."""

from typing import Any

LOAD = "open_requests"


def wanted_replicas(context: Any) -> tuple[float, dict[str, Any]]:
    if not (loads := (context.aggregated_metrics or {}).get(LOAD)):
        return context.target_num_replicas, {}
    return max(1, sum(loads.values()) / context.config.target_ongoing_requests), {}
