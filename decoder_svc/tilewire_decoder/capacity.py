"""How much a decoder takes on: the flags, with the defaults that depend on the device."""

import os
from dataclasses import dataclass
from typing import Self

from tilewire.errors import StartupError
from tilewire.model.description import Language
from tilewire.settings import CPU_KV_BYTES, DecoderSettings
from tilewire_kernels.paging import BLOCK_SIZE, Run


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    step_tokens: int
    step_sequences: int
    buffer_bytes: int

    @classmethod
    def of(cls, spec: Language, settings: DecoderSettings, on_gpu: bool) -> Self:
        length = settings.max_model_len or spec.default_positions
        if length > spec.max_positions:
            raise StartupError(
                f"--max-model-len is {length:,}, but the model reaches only "
                f"{spec.max_positions:,} tokens; lower it"
            )
        tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 512)
        if (buffer_bytes := settings.embedding_buffer_bytes) is None:
            buffer_bytes = 1 << 30 if on_gpu else 128 << 20
        return cls(length, tokens, min(tokens, settings.max_num_seqs), buffer_bytes)

    @property
    def request_blocks(self) -> int:
        return -(-self.max_model_len // BLOCK_SIZE)

    def heaviest_step(self) -> list[Run]:
        """Decodes and prompts that fill every limit, at the end of full contexts, in block 0."""
        decodes = min(self.step_sequences - 1, self.step_tokens - 2)
        counts, left = [1] * decodes, self.step_tokens - max(0, decodes)
        counts += [min(self.max_model_len, rest) for rest in range(left, 0, -self.max_model_len)]
        blocks = [0] * self.request_blocks
        return [(self.max_model_len - count, self.max_model_len, blocks) for count in counts]

    def blocks_on_cpu(self, block_bytes: int, asked_bytes: int | None) -> int:
        if asked_bytes is None:
            useful = self.request_blocks * self.step_sequences
            return max(self.request_blocks, min(CPU_KV_BYTES // block_bytes, useful))
        # The system grants any amount at first, and ends the process once the cache has filled.
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return self._blocks_as_asked(block_bytes, asked_bytes, memory, "this machine has")

    def blocks_on_gpu(
        self, block_bytes: int, asked_bytes: int | None, utilization: float, free: int, total: int
    ) -> int:
        """`free` is what is left of the GPU, by all its processes, at the peak of a step."""
        if asked_bytes is not None:
            return self._blocks_as_asked(
                block_bytes, asked_bytes, free - self.buffer_bytes, "its GPU has room for"
            )
        taken = total - free + self.buffer_bytes
        blocks = max(0, int(utilization * total) - taken) // block_bytes
        if blocks < self.request_blocks:
            needed = (taken + self.request_blocks * block_bytes) / total
            remedies = [
                f"lower --max-model-len to {blocks * BLOCK_SIZE}" * bool(blocks),
                f"raise --gpu-memory-utilization to {needed + 0.005:.2f}" * (needed < 0.98),
                "raise --tensor-parallel-size",
            ]
            raise StartupError(
                f"weights, activations and other processes take {taken / 2**30:.1f} of the GPU's "
                f"{total / 2**30:.1f} GiB, which leaves a KV cache of {blocks * BLOCK_SIZE:,} "
                f"tokens, but one request may need {self.max_model_len:,}; "
                + ", or ".join(filter(None, remedies))
            )
        return blocks

    def _blocks_as_asked(self, block_bytes: int, asked_bytes: int, most: int, limit: str) -> int:
        if asked_bytes > most:
            raise StartupError(
                f"--kv-cache-memory-bytes is {asked_bytes:,}, but {limit} {most:,}; lower it"
            )
        if (blocks := asked_bytes // block_bytes) < self.request_blocks:
            raise StartupError(
                f"the KV cache would hold {blocks * BLOCK_SIZE:,} tokens, but one request may need "
                f"{self.max_model_len:,}; raise --kv-cache-memory-bytes to "
                f"{self.request_blocks * block_bytes} or lower --max-model-len"
            )
        return blocks
