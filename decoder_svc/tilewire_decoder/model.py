"""One rank's share of the language model's forward pass, over a flat batch and a paged KV cache.

Projections that widen are split by their outputs, and those that narrow by their inputs, so each
half of a layer ends in one sum over the ranks.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tilewire.model.description import Language
from tilewire.model.weights import Weights
from tilewire.sharding import Shard
from tilewire_decoder.group import Group
from tilewire_decoder.rope import rotations
from tilewire_kernels.paging import KvCache, PagedBatch
from tilewire_kernels.reference import DecoderLayer, HeadNorms, Kernels, Norm


def _norm(name: str, spec: Language, weights: Weights, kernels: Kernels) -> Norm:
    return Norm(kernels.parameter(weights(name)), None, spec.norm_epsilon)


def _layer(
    i: int, spec: Language, shard: Shard, weights: Weights, kernels: Kernels, group: Group
) -> DecoderLayer:
    queries, keys = (
        range(heads.start * spec.head_dim, heads.stop * spec.head_dim)
        for heads in (shard.heads, shard.kv_heads)
    )
    qkv: dict[str, range | None] = {f"{i}.q": queries, f"{i}.k": keys, f"{i}.v": keys}
    qkv_bias = weights.stacked(qkv, ".bias") if spec.qkv_bias else None
    head_norms = None
    if spec.qk_norm:
        q_norm, k_norm = (kernels.parameter(weights(f"{i}.{n}_norm")) for n in "qk")
        head_norms = HeadNorms(q_norm, k_norm, spec.norm_epsilon)
    # The bias must enter the sum once, so only rank 0 adds it.
    out_bias = weights.optional(f"{i}.out.bias") if group.rank == 0 else None
    rejoin = partial(kernels.rejoin, scale=None, total=group.sum if group.size > 1 else None)
    next_norm = f"{i + 1}.attention_norm" if i + 1 < spec.layers else "norm"

    return DecoderLayer(
        qkv=kernels.linear(weights.stacked(qkv), qkv_bias),
        head_norms=head_norms,
        out=rejoin(
            weights(f"{i}.out", columns=queries),
            out_bias,
            norm=_norm(f"{i}.mlp_norm", spec, weights, kernels),
        ),
        gate_up=kernels.linear(
            weights.stacked({f"{i}.gate": shard.mlp, f"{i}.up": shard.mlp}), activation="silu_gate"
        ),
        down=rejoin(
            weights(f"{i}.down", columns=shard.mlp),
            None,
            norm=_norm(next_norm, spec, weights, kernels),
        ),
    )


class LanguageModel:
    def __init__(
        self,
        spec: Language,
        shards: Sequence[Shard],
        weights: Weights,
        kernels: Kernels,
        group: Group,
        positions: int,
    ) -> None:
        shard = shards[group.rank]
        self._group = group
        self._dtype = kernels.dtype
        self._vocabulary = shard.vocabulary
        self._vocabulary_sizes = [len(each.vocabulary) for each in shards]
        # The two largest first, while the copies that loading makes add to little else.
        head = weights("head", shard.vocabulary)
        if kernels.device.type == "cuda":
            # cuBLAS takes a far slower path when the logits' rows are not 16 bytes apart.
            head = torch.nn.functional.pad(head, (0, 0, 0, -len(head) % 8))
        self._head = kernels.head(head)
        del head
        # Kept in the stored type: only the rows that a step looks up are converted.
        self._table = weights("embed", shard.vocabulary).to(
            kernels.device, copy=True, memory_format=torch.contiguous_format
        )
        self._rotations = rotations(spec, positions).to(kernels.device)
        layers = [_layer(i, spec, shard, weights, kernels, group) for i in range(spec.layers)]
        self._layers = kernels.stack(layers, len(shard.kv_heads), spec.head_dim)
        self._first_norm = partial(
            kernels.norm, norm=_norm("0.attention_norm", spec, weights, kernels)
        )

    def embed(self, tokens: Tensor) -> Tensor:
        """This rank's part of the embeddings: zeros for tokens outside its slice of the table."""
        rows = tokens - self._vocabulary.start
        held = rows.clamp(0, len(self._table) - 1)
        return torch.where((rows == held)[:, None], self._table[held], 0).to(self._dtype)

    def __call__(self, x: Tensor, caches: Sequence[KvCache], batch: PagedBatch) -> Tensor:
        """From this rank's part of the embeddings, [tokens, width], to normed hidden states."""
        stream, rotation = self._group.sum(x), self._rotations[batch.positions]
        return self._layers(stream, self._first_norm(stream), rotation, caches, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole only on rank 0."""
        own = self._head(hidden)[:, : len(self._vocabulary)]
        return self._group.join_columns(own, self._vocabulary_sizes)
