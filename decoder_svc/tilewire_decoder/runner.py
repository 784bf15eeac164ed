"""Turns a step into tensors, runs the model and samples. All of it happens on the model thread."""

import logging

import torch
from torch import Tensor

from tilewire.errors import Reason, RequestError, StartupError
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.description import Description, Language
from tilewire.model.weights import read_weights
from tilewire.settings import DecoderSettings
from tilewire_decoder.model import LanguageModel
from tilewire_decoder.sampler import sample
from tilewire_decoder.scheduling.step import Step
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE, PagedBatch

logger = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 768 << 20


class Runner:
    def __init__(
        self, description: Description, checkpoint: Checkpoint, settings: DecoderSettings
    ) -> None:
        spec, kernels = description.language, choose_kernels(settings.dtype)
        self.fingerprints = checkpoint.fingerprints(description)
        self.max_model_len = settings.max_model_len or spec.max_positions
        self.blocks = _count_blocks(spec, kernels.dtype, self.max_model_len, settings)
        self._dtype_name = str(kernels.dtype).removeprefix("torch.")
        self._device = kernels.device
        logger.info(
            "computing in %s with the %s kernels; the KV cache holds %d tokens",
            *(self._dtype_name, kernels.name, self.blocks * BLOCK_SIZE),
        )
        with read_weights(checkpoint, spec.prefixes, "language") as weights:
            self._model = LanguageModel(spec, weights, kernels, self.max_model_len)
        self._caches = [
            kernels.kv_cache(self.blocks, spec.kv_heads, spec.head_dim) for _ in range(spec.layers)
        ]

    @torch.inference_mode()
    def run(self, step: Step) -> list[int | RequestError | None]:
        """For each chunk: its token or its failure, or None if it does not sample."""
        outcomes: list[int | RequestError | None] = [None] * len(step)
        logits = self.logits(step)
        finite = logits.sum(1).isfinite().tolist()
        sampling = (index for index, chunk in enumerate(step) if chunk.samples)
        for index, row, is_finite in zip(sampling, logits, finite, strict=True):
            request = step[index].request
            if is_finite:
                outcomes[index] = sample(
                    row, request.sampling, request.tokens, request.prompt_length
                )
            else:
                outcomes[index] = RequestError(
                    Reason.NON_FINITE,
                    f"the decoder computed non-finite logits in {self._dtype_name}; "
                    "check that the checkpoint is undamaged",
                )
        return outcomes

    @torch.inference_mode()
    def logits(self, step: Step) -> Tensor:
        """[chunks that sample, vocabulary]"""
        tokens = [token for c in step for token in c.request.tokens[c.start : c.end]]
        positions = [position for c in step for position in range(c.start, c.end)]
        x = self._model.embed(torch.tensor(tokens, device=self._device))
        row, last_rows = 0, []
        for chunk in step:
            for inlay in chunk.inlays:
                rows = inlay.embeddings[inlay.first : inlay.end]
                x[row + inlay.offset : row + inlay.offset + len(rows)] = rows
            row += chunk.end - chunk.start
            if chunk.samples:
                last_rows.append(row - 1)

        batch = PagedBatch.of([(c.start, c.end, c.blocks) for c in step], self._device)
        hidden = self._model(x, torch.tensor(positions, device=self._device), self._caches, batch)
        return self._model.logits(hidden[last_rows]) if last_rows else torch.empty(0, 0)


def _count_blocks(
    spec: Language, dtype: torch.dtype, max_model_len: int, settings: DecoderSettings
) -> int:
    if max_model_len > spec.max_positions:
        raise StartupError(
            f"--max-model-len is {max_model_len:,}, but the model reaches only "
            f"{spec.max_positions:,} tokens; lower it"
        )
    block_bytes = 2 * spec.layers * spec.kv_heads * spec.head_dim * BLOCK_SIZE * dtype.itemsize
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
