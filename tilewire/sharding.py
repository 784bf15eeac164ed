"""Which slice of the language model each tensor-parallel rank holds."""

from dataclasses import dataclass
from itertools import pairwise

from tilewire.errors import StartupError
from tilewire.model.description import Language

_ALIGNMENT = 64  # matrix units are fastest on multiples of this


@dataclass(frozen=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    vocabulary: range


def plan_shards(spec: Language, ranks: int) -> list[Shard]:
    """Nothing need divide, and nothing is padded.

    A query head always sits with its KV head. Up to one rank for each KV head, ranks take whole
    groups. Beyond that, a KV head is copied to several ranks, which share out its query heads.
    """
    if ranks > (most := min(spec.heads, spec.mlp_width, spec.vocabulary)):
        raise StartupError(
            f"--tensor-parallel-size {ranks} cannot work with this model's {spec.heads} attention "
            f"heads; use any size from 1 to {most}"
        )
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        heads = _split(range(spec.heads), ranks, group)
    else:
        groups = _split(range(spec.heads), spec.kv_heads)
        sharers = _split(range(ranks), spec.kv_heads)
        heads = [part for g, s in zip(groups, sharers, strict=True) for part in _split(g, len(s))]
    mlps, vocabularies = (
        _split(range(size), ranks, _ALIGNMENT if size >= 8 * _ALIGNMENT * ranks else 1)
        for size in (spec.mlp_width, spec.vocabulary)
    )
    return [
        Shard(own, range(own[0] // group, own[-1] // group + 1), mlp, vocabulary)
        for own, mlp, vocabulary in zip(heads, mlps, vocabularies, strict=True)
    ]


def _split(whole: range, parts: int, unit: int = 1) -> list[range]:
    units = len(whole) // unit
    edges = [*(part * units // parts * unit for part in range(parts)), len(whole)]
    return [whole[start:end] for start, end in pairwise(edges)]
