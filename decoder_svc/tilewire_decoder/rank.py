"""What every rank does: hold a shard and its KV cache, and compute the plans that it is given."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, count

import torch
from torch import Tensor

from tilewire.errors import ReplicaLostError, StartupError
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.description import Language
from tilewire.model.weights import read_weights
from tilewire.settings import DecoderSettings
from tilewire.sharding import plan_shards
from tilewire_decoder.capacity import Capacity
from tilewire_decoder.graphs import DecodeGraphs
from tilewire_decoder.group import Group
from tilewire_decoder.model import LanguageModel
from tilewire_decoder.plan import LAST_SAMPLES, Plan
from tilewire_decoder.sampler import heaviest_row, sample
from tilewire_kernels.comparison import compare_language_kernels
from tilewire_kernels.paging import BLOCK_SIZE, PagedBatch
from tilewire_kernels.reference import Kernels

logger = logging.getLogger(__name__)


class Rank:
    @torch.inference_mode()
    def __init__(
        self,
        spec: Language,
        checkpoint: Checkpoint,
        settings: DecoderSettings,
        kernels: Kernels,
        group: Group,
        on_step: Callable[[int], None],
    ) -> None:
        on_gpu, shards = kernels.device.type == "cuda", plan_shards(spec, group.size)
        shard = shards[group.rank]
        self.group = group
        self.kernels = kernels
        self.fingerprints = checkpoint.fingerprints()
        self.capacity = capacity = Capacity.of(spec, settings, on_gpu)
        self._on_step: Callable[[int], None] = lambda _step: None
        self._graphs: DecodeGraphs | None = None
        self._cache_shape = spec.layers, len(shard.kv_heads), spec.head_dim

        # Every rank has the same blocks, so the one with the most KV heads sets their number.
        head_bytes = 2 * spec.layers * spec.head_dim * BLOCK_SIZE * kernels.dtype.itemsize
        block_bytes = head_bytes * max(len(each.kv_heads) for each in shards)
        asked_bytes = settings.kv_cache_memory_bytes
        self.blocks = 0 if on_gpu else capacity.blocks_on_cpu(block_bytes, asked_bytes)
        if group.rank == 0:
            logger.info("computing in %s", kernels)
        heads = len(shard.heads), len(shard.kv_heads), spec.head_dim
        StartupError.raise_any(
            compare_language_kernels(kernels, spec.width, len(shard.mlp), heads, spec.qk_norm)
        )
        with read_weights(checkpoint, "language", quiet=group.rank > 0) as weights:
            self._model = LanguageModel(
                spec, shards, weights, kernels, group, capacity.max_model_len
            )
        graphs = kernels.replayable and not settings.enforce_eager
        group.agree(
            f"model {self.fingerprints.description}, weights {self.fingerprints.language}, "
            f"{kernels.dtype_name}, {capacity}, {self.blocks} blocks and graphs {graphs}"
        )

        if on_gpu or kernels.unproven:
            self._take_heaviest_step()
        if on_gpu:
            # torch still holds what that step took at its peak, so this counts it.
            memory = torch.cuda.mem_get_info(kernels.device)
            share = settings.gpu_memory_utilization
            self.blocks = group.least(
                capacity.blocks_on_gpu(block_bytes, asked_bytes, share, *memory)
            )
            torch.cuda.empty_cache()
        self._allocate(self.blocks + graphs)
        if graphs:
            self._graphs = DecodeGraphs(
                self._forward,
                capacity.step_sequences,
                capacity.request_blocks,
                spare_block=self.blocks,
                transfers=kernels.transfers,
            )
        if group.rank == 0:
            replayed = (
                f"; graphs replay up to {self._graphs.sizes[-1]} decodes" if self._graphs else ""
            )
            logger.info("the KV cache holds %d tokens%s", self.blocks * BLOCK_SIZE, replayed)
        self._on_step = on_step  # only now, or the watchdog would time the compiler

    def follow(self) -> None:
        """The life of every rank but 0."""
        for number in count(1):
            try:
                packed = self.group.share()
            except RuntimeError as error:  # also when machine 0 was stopped on purpose
                raise ReplicaLostError(
                    f"another rank stopped or was cut off after step {number - 1}; see its log"
                ) from error
            with self.guard(number):
                plan = Plan.unpack(packed)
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
        self,
        plan: Plan,
        inlays: Sequence[tuple[int, Tensor]] = (),
        last_samples: Tensor | None = None,
    ) -> Tensor:
        """Queues the plan, and returns the sampled rows' logits. Rank 0 alone has the rest."""
        self._on_step(plan.number)
        transfers = self.kernels.transfers
        if not plan.tokens:
            if transfers.is_lost():
                raise RuntimeError(f"{transfers.device} has stopped working")
            return torch.empty(0, 0, device=transfers.device)
        tokens = self._tokens(plan, last_samples)
        if self._graphs and self._graphs.fits(len(tokens), len(plan.runs)) and not plan.has_inlays:
            hidden = self._graphs.replay(tokens, plan.runs)
        else:
            hidden = self._forward(tokens, PagedBatch.of(plan.runs, transfers), inlays)
        if not plan.sampled_rows:
            return hidden[:0]
        if len(plan.sampled_rows) < len(hidden):
            hidden = hidden[transfers.upload(plan.sampled_rows)]
        return self._model.logits(hidden)

    def _tokens(self, plan: Plan, last_samples: Tensor | None) -> Tensor:
        tokens = self.kernels.transfers.upload(plan.tokens)
        if (needed := LAST_SAMPLES + 1 - min(plan.tokens)) <= 0:
            return tokens
        known = tokens.new_empty(needed) if last_samples is None else last_samples[:needed]
        self.group.spread(known)
        rows = LAST_SAMPLES - tokens
        return torch.where(rows >= 0, known[rows.clamp(min=0)], tokens)

    def _forward(
        self, tokens: Tensor, batch: PagedBatch, inlays: Sequence[tuple[int, Tensor]] = ()
    ) -> Tensor:
        x = self._model.embed(tokens)
        for row, embeddings in inlays:  # the other ranks get them in the sum of the embeddings
            x[row : row + len(embeddings)] = embeddings
        return self._model(x, self._caches, batch)

    def _allocate(self, blocks: int) -> None:
        layers, kv_heads, head_dim = self._cache_shape
        self._caches = [self.kernels.kv_cache(blocks, kv_heads, head_dim) for _ in range(layers)]

    def _take_heaviest_step(self) -> None:
        """It compiles every kernel, connects the ranks, and shows how much memory a step needs."""
        self._allocate(1)
        for cache in self._caches:
            cache.keys.zero_(), cache.values.zero_()
        runs = self.capacity.heaviest_step()
        ends = list(accumulate(end - start for start, end, _ in runs))
        plan = Plan(0, [LAST_SAMPLES] * ends[-1], [end - 1 for end in ends], runs)
        logits = self.compute(plan, last_samples=self.kernels.transfers.upload([0]))
        if self.group.rank == 0:
            rows = [heaviest_row(logits.shape[1])] * len(logits)
            sample(logits, rows, self.kernels).wait()
