"""What `tilewire status` shows: every replica as this gateway sees it."""

from typing import Any

from tilewire.serving.replicas import Replica, State
from tilewire_gateway.entrance import Entrance
from tilewire_gateway.gateway import Gateway


def status_of(gateway: Gateway, entrance: Entrance) -> dict[str, Any]:
    router = gateway.router
    problem, image_problem = entrance.problem(), router.problem(has_images=True)
    return {
        "model": gateway.model_name,
        "requests": len(entrance.calls),
        "problem": problem and str(problem),
        "image_problem": image_problem and str(image_problem),
        "replicas": [*map(_replica, router.encoders.listed + router.decoders.listed)],
    }


def _replica(replica: Replica) -> dict[str, Any]:
    encoder, decoder = replica.info.encoder, replica.info.decoder
    load: dict[str, float] = {}
    if replica.state is not State.DOWN and replica.info.HasField("encoder"):
        load = {"queued_tiles": encoder.pending_tiles, "staged_tiles": encoder.staged_tiles}
    elif replica.state is not State.DOWN:
        load = {
            "requests": decoder.requests,
            "queued_tokens": decoder.queued_tokens,
            "kv_usage_ratio": round(decoder.used_blocks / max(1, decoder.blocks), 3),
            "reachable_encoders": len(decoder.encoders),
        }
    return {
        "tier": replica.tier,
        "address": replica.address,
        "state": replica.state.value,
        "problem": replica.problem or None,
        "load": load,
    }
