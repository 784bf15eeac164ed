"""A decoder's metrics."""

from prometheus_client import Counter, Gauge

from tilewire.serving.metrics import REGISTRY
from tilewire_decoder.scheduling.backlog import queued_tokens, tokens_waiting_for_tiles
from tilewire_decoder.scheduling.scheduler import Scheduler

PREEMPTIONS = Counter(
    "tilewire_decoder_preemptions",
    "Requests that had to give their KV blocks back.",
    registry=REGISTRY,
)


def report(scheduler: Scheduler) -> None:
    """Gauges that read the scheduler at each scrape."""
    pool, buffer = scheduler.pool, scheduler.buffer
    for name, text, read in (
        ("requests", "Requests queued or running.", lambda: len(scheduler)),
        (
            "queued_tokens",
            "Prompt tokens still to be computed.",
            lambda: queued_tokens(scheduler.prompts),
        ),
        (
            "tokens_waiting_for_tiles",
            "Those of the queued tokens that wait for an encoder.",
            lambda: tokens_waiting_for_tiles(scheduler.prompts),
        ),
        (
            "kv_usage_ratio",
            "Share of the KV blocks that requests hold.",
            lambda: 1 - pool.available / pool.capacity,
        ),
        (
            "buffer_usage_ratio",
            "Share of the embedding buffer that requests hold.",
            lambda: buffer.reserved_rows / buffer.capacity_rows,
        ),
    ):
        Gauge(f"tilewire_decoder_{name}", text, registry=REGISTRY).set_function(read)
