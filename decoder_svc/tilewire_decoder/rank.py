"""What every rank does: hold a shard and its KV cache, and compute the plans that it is given."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor

from tilewire.errors import StartupError
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.description import Language
from tilewire.model.weights import read_weights
from tilewire.serving.lost import ReplicaLostError
from tilewire.settings import DecoderSettings
from tilewire.sharding import plan_shards
from tilewire_decoder.group import Group
from tilewire_decoder.model import LanguageModel
from tilewire_decoder.plan import Plan
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE, PagedBatch

logger = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 768 << 20


class Rank:
    def __init__(
        self,
        spec: Language,
        checkpoint: Checkpoint,
        settings: DecoderSettings,
        group: Group,
        on_step: Callable[[int], None],
    ) -> None:
        kernels, shards = (
            choose_kernels(settings.dtype, group.device),
            plan_shards(spec, group.size),
        )
        self.group = group
        self.kernels = kernels
        self.overlaps = kernels.transfers.overlaps
        self.fingerprints = checkpoint.fingerprints()
        self.max_model_len = _max_model_len(spec, settings)
        # Every rank has the same blocks, so the one with the most KV heads sets their number.
        head_bytes = 2 * spec.layers * spec.head_dim * BLOCK_SIZE * kernels.dtype.itemsize
        block_bytes = head_bytes * max(len(shard.kv_heads) for shard in shards)
        self.blocks = _count_blocks(block_bytes, self.max_model_len, settings)
        if group.device.type == "cpu" and settings.kv_cache_memory_bytes:
            _require_memory(settings.kv_cache_memory_bytes)
        self._on_step = on_step

        if group.rank == 0:
            logger.info(
                "computing in %s; the KV cache holds %d tokens", kernels, self.blocks * BLOCK_SIZE
            )
        with read_weights(checkpoint, "language", quiet=group.rank > 0) as weights:
            self._model = LanguageModel(spec, shards, weights, kernels, group, self.max_model_len)
        kv_heads = len(shards[group.rank].kv_heads)
        self._caches = [
            kernels.kv_cache(self.blocks, kv_heads, spec.head_dim) for _ in range(spec.layers)
        ]
        group.agree(
            f"model {self.fingerprints.description}, weights {self.fingerprints.language}, "
            f"{kernels.dtype_name}, {self.max_model_len} tokens and {self.blocks} blocks"
        )

    def follow(self) -> None:
        """The life of every rank but 0."""
        for number in count(1):
            with self.guard(number):
                plan = Plan.unpack(self.group.share())
                if plan.number != number:
                    raise ValueError(f"the plan is for step {plan.number}")
                self.compute(plan)

    @contextmanager
    def guard(self, step: int) -> Iterator[None]:
        """A lone rank on a working device can fail one step and go on. No other can."""
        try:
            yield
        except Exception as error:
            if self.group.size == 1 and not self.kernels.transfers.is_lost():
                raise
            raise ReplicaLostError(f"step {step} failed with {error!r}") from error

    @torch.inference_mode()
    def compute(
        self, plan: Plan, inlays: Sequence[tuple[int, Tensor]] = (), _last: Tensor | None = None
    ) -> Tensor:
        """Returns the sampled rows' logits. Rank 0 alone has `inlays`: (first row, embeddings)."""
        self._on_step(plan.number)
        if not plan.tokens:
            return torch.empty(0, 0)
        device = self.group.device
        x = self._model.embed(torch.tensor(plan.tokens, device=device))
        for row, embeddings in inlays:  # the other ranks get them in the sum of the embeddings
            x[row : row + len(embeddings)] = embeddings
        positions = [position for start, end, _ in plan.runs for position in range(start, end)]
        batch = PagedBatch.of(plan.runs, device)
        hidden = self._model(x, torch.tensor(positions, device=device), self._caches, batch)
        if not plan.sampled_rows:
            return torch.empty(0, 0)
        return self._model.logits(hidden[list(plan.sampled_rows)])


def _max_model_len(spec: Language, settings: DecoderSettings) -> int:
    length = settings.max_model_len or spec.default_positions
    if length > spec.max_positions:
        raise StartupError(
            f"--max-model-len is {length:,}, but the model reaches only "
            f"{spec.max_positions:,} tokens; lower it"
        )
    return length


def _require_memory(cache_bytes: int) -> None:
    """The system grants any amount at first, and ends the process once the cache has filled."""
    if cache_bytes > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise StartupError(
            f"--kv-cache-memory-bytes is {cache_bytes:,}, but this machine has {memory:,}; lower it"
        )


def _count_blocks(block_bytes: int, max_model_len: int, settings: DecoderSettings) -> int:
    needed = -(-max_model_len // BLOCK_SIZE)
    if settings.kv_cache_memory_bytes is None:
        return max(needed, min(_DEFAULT_KV_BYTES // block_bytes, needed * settings.max_num_seqs))
    blocks = settings.kv_cache_memory_bytes // block_bytes
    if blocks < needed:
        raise StartupError(
            f"the KV cache would hold {blocks * BLOCK_SIZE:,} tokens, but one request may need "
            f"{max_model_len:,}; raise --kv-cache-memory-bytes to {needed * block_bytes} "
            "or lower --max-model-len"
        )
    return blocks
