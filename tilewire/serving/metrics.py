"""This process's Prometheus metrics, and those that every tier has."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

# Our own, so that a program which imports Tilewire finds nothing of ours in its metrics.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
disable_created_metrics()

# From a decode step on a GPU to a long prompt on a CPU.
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]

STAGE_SECONDS = Histogram(
    "tilewire_stage_seconds",
    "Time spent in each stage of a request's way.",
    ["stage"],
    buckets=SECONDS,
    registry=REGISTRY,
)
MISMATCHES = Counter(
    "tilewire_mismatches",
    "Calls that failed because tiers disagreed on rows, width or fingerprint.",
    registry=REGISTRY,
)
