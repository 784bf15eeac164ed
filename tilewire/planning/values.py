"""A plan as values for the Helm chart."""

import math
from typing import Any

import yaml

from tilewire.planning.hardware import GIB, Gpu
from tilewire.planning.replicas import encoder_bytes
from tilewire.planning.sizing import Plan

_RANK_CORES, _RANK_GIB, _ENCODER_GIB = 3, 12, 8


def helm_values(plan: Plan, model: str) -> str:
    """`model` is a hub's NAME[@REVISION], or a folder as the pods see it."""
    question, fleet = plan.question, plan.apart
    ranks = fleet.decoder.ranks
    nodes = math.ceil(ranks / question.gpus_per_node)
    name, _, revision = (model, "", "") if model.startswith("/") else model.partition("@")
    encoder_gib = max(_ENCODER_GIB, math.ceil(encoder_bytes(question) / GIB))
    values = {
        "model": {"name": name, "revision": revision},
        **({"modelCache": {"claim": "models"}} if name.startswith("/") else {}),
        "gateway": _tier(plan.gateways, max_dynamic_patch=question.max_dynamic_patch),
        "encoder": _tier(max(1, fleet.encoders))
        | _worker(question.encoder_gpu, plan.encoder_cores, encoder_gib),
        "decoder": {"tensorParallelSize": ranks, "nodes": nodes}
        | _tier(
            fleet.decoders,
            max_model_len=question.max_model_len,
            max_num_seqs=question.max_num_seqs,
            kv_cache_memory_bytes=question.kv_cache_memory_bytes,
        )
        | _worker(question.gpu, _RANK_CORES * ranks // nodes, _RANK_GIB * ranks // nodes),
    }
    cards = [gpu.name if gpu else "CPUs" for gpu in (question.encoder_gpu, question.gpu)]
    return (
        f"# An estimate by `tilewire plan`, for {question.request_rate:g} requests a second.\n"
        f"# Add node selectors that put encoders on {cards[0]} and decoders on {cards[1]}.\n"
        + "# The chart runs an encoder even for text alone.\n" * (not fleet.encoders)
        + "# Put the model on a volume, and name its claim below.\n" * name.startswith("/")
        + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    )


def _tier(replicas: int, **flags: int | None) -> dict[str, Any]:
    given = {name.replace("_", "-"): value for name, value in flags.items() if value}
    return {"replicas": replicas, "flags": given, "autoscaling": {"maxReplicas": 2 * replicas}}


def _worker(gpu: Gpu | None, cores: int, gib: int) -> dict[str, Any]:
    if not gpu:
        return {"device": "cpu"}
    return {"device": "cuda", "resources": {"requests": {"cpu": cores, "memory": f"{gib}Gi"}}}
