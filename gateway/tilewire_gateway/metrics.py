"""A gateway's metrics, and those of the workers that only it can reach."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace

import grpc
from prometheus_client import Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tilewire.errors import Reason
from tilewire.internal.v1.replica_pb2 import GetMetricsRequest
from tilewire.internal.v1.replica_pb2_grpc import ReplicaServiceStub
from tilewire.serving.fleet import Fleet
from tilewire.serving.metrics import REGISTRY, SECONDS
from tilewire.serving.replicas import Replica, State

_RELAY_SECONDS = 2


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"tilewire_{name}", text, labels, registry=REGISTRY)


def _gauge(name: str, text: str, *labels: str) -> Gauge:
    return Gauge(f"tilewire_{name}", text, labels, registry=REGISTRY)


def _seconds(name: str, text: str) -> Histogram:
    return Histogram(f"tilewire_{name}_seconds", text, buckets=SECONDS, registry=REGISTRY)


REQUESTS = _counter("requests", "Ended requests: ok, cancelled, or the error's reason.", "outcome")
PROMPT_TOKENS = _counter("prompt_tokens", "Prompt tokens of the requests that got a token.")
CACHED_TOKENS = _counter("cached_tokens", "Those of them that came from the prefix cache.")
COMPLETION_TOKENS = _counter("completion_tokens", "Generated tokens.")
FAILOVERS = _counter("failovers", "Answers and images moved on from a replica of a tier.", "tier")
FIRST_TOKEN = _seconds("first_token", "From a request's arrival to its first token.")
INTER_TOKEN = _seconds("inter_token", "From one token of an answer to the next.")
REQUEST_TIME = _seconds("request", "From a request's arrival to its last token.")
OPEN_REQUESTS = _gauge("gateway_requests", "Requests under way.")
INFLIGHT_BYTES = _gauge("gateway_inflight_bytes", "What counts against --max-inflight-bytes.")
_REPLICAS = _gauge("replicas", "Replicas as this gateway sees them.", "tier", "state")

# A series that first appears with a count of 1 shows no increase.
for _outcome in ("ok", "cancelled", *(reason.name.lower() for reason in Reason)):
    REQUESTS.labels(_outcome)
for _tier in ("encoder", "decoder"):
    FAILOVERS.labels(_tier)


def count_tokens(count: int, last_at: float) -> float:
    """Takes and returns the time of an answer's last tokens, which at first is 0."""
    now = time.monotonic()
    COMPLETION_TOKENS.inc(count)
    for _ in range(count if last_at else 0):
        INTER_TOKEN.observe((now - last_at) / count)
    return now


async def scrape(fleets: Sequence[Fleet]) -> bytes:
    """Workers on Unix sockets have no port of their own, so theirs come too, labelled."""
    for fleet in fleets:
        for state in State:
            count = sum(replica.state is state for replica in fleet.listed)
            _REPLICAS.labels(fleet.tier, state.value).set(count)
    local = [r for fleet in fleets for r in fleet.listed if r.address.startswith("unix:")]
    families = {family.name: family for family in REGISTRY.collect()}
    for worker, theirs in zip(local, await asyncio.gather(*map(_ask, local)), strict=True):
        name = worker.address.rpartition("/")[2]
        for family in theirs:
            samples = [s._replace(labels=s.labels | {"worker": name}) for s in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples.extend(samples)
    return generate_latest(SimpleNamespace(collect=families.values))


async def _ask(worker: Replica) -> Iterable[Metric]:
    with suppress(grpc.RpcError):
        stub = ReplicaServiceStub(worker.channel)
        reply = await stub.GetMetrics(GetMetricsRequest(), timeout=_RELAY_SECONDS)
        return text_string_to_metric_families(reply.text)
    return ()
