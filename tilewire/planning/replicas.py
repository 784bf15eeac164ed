"""What one encoder and one decoder can do with a workload."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tilewire.model.description import Language
from tilewire.planning import costs, hardware
from tilewire.planning.hardware import BANDWIDTH_REACHED, FLOPS_REACHED, Gpu
from tilewire.planning.question import ITEMSIZE, MEASURED_PROMPT, Question
from tilewire.settings import CPU_KV_BYTES
from tilewire.sharding import plan_shards


def tower_seconds(question: Question, gpu: Gpu | None) -> float:
    """For one request. A measured rate is taken to follow the data sheets to another card."""
    rate, measured_on = question.tiles_per_second, question.encoder_gpu
    if rate and (measured_on or not gpu):  # a CPU's rate says nothing of a card's
        return question.tiles / rate * (measured_on.flops / gpu.flops if gpu and measured_on else 1)
    assert gpu
    return costs.tower_flops(question.model, question.tiles) / (FLOPS_REACHED * gpu.flops)


def encoder_bytes(question: Question) -> int:
    return ITEMSIZE * costs.tower_weights(question.model) + hardware.ENCODER_RESERVE


@dataclass(frozen=True)
class Capacity:
    requests_per_second: float
    limit: str  # what keeps it from more


def encoder_capacity(question: Question) -> Capacity:
    tower, wire = tower_seconds(question, question.encoder_gpu), question.wire_seconds
    return Capacity(1 / max(tower, wire), "the tower" if tower > wire else "its network")


@dataclass(frozen=True)
class Decoder:
    """With `shares`, an encoder on each of its GPUs takes memory and time from it."""

    question: Question
    ranks: int
    shares: bool = False

    @cached_property
    def _part(self) -> Language:
        """That of the busiest rank, which sets the pace."""
        whole = self.question.model.language
        parts = [
            replace(
                whole,
                heads=len(shard.heads),
                kv_heads=len(shard.kv_heads),
                mlp_width=len(shard.mlp),
                vocabulary=len(shard.vocabulary),
            )
            for shard in plan_shards(whole, self.ranks)
        ]
        return max(parts, key=costs.step_weights)

    @property
    def weight_bytes(self) -> int:
        """Of each rank."""
        return ITEMSIZE * costs.language_weights(self._part)

    @property
    def room_bytes(self) -> int:
        """For the KV cache, on each of its GPUs."""
        question = self.question
        assert question.gpu
        taken = self.weight_bytes + hardware.DECODER_RESERVE + self.shares * encoder_bytes(question)
        # A cache of a given size is not held to --gpu-memory-utilization.
        share = 1 if question.kv_cache_memory_bytes else hardware.MEMORY_UTILIZATION
        return max(0, int(share * question.gpu.memory) - taken)

    @cached_property
    def kv_tokens(self) -> int:
        question, token_bytes = self.question, ITEMSIZE * costs.kv_values(self._part)
        asked = question.kv_cache_memory_bytes
        if not question.gpu:
            return (
                asked or max(CPU_KV_BYTES, question.longest_context * token_bytes)
            ) // token_bytes
        wanted = asked or self.room_bytes
        return wanted // token_bytes if wanted <= self.room_bytes else 0

    @property
    def fits(self) -> bool:
        return self.kv_tokens >= self.question.longest_context

    @cached_property
    def prefill_seconds(self) -> float:
        tokens = self.question.prompt_tokens
        flops = costs.prefill_flops(self._part, tokens)
        return flops / self._flops + self._sums(tokens) * (
            not self.question.prefill_tokens_per_second
        )

    @cached_property
    def opening_seconds(self) -> float:
        """For which each new request keeps the running ones from their next token."""
        tower = tower_seconds(self.question, self.question.gpu) if self.shares else 0
        return self.prefill_seconds + tower / self.ranks

    def step_seconds(self, batch: float) -> float:
        question, weights = self.question, costs.step_weights(self._part)
        context = question.prompt_tokens + question.output_tokens / 2
        products = ITEMSIZE * weights / self._bandwidth + 2 * weights * (batch - 1) / self._flops
        attention = ITEMSIZE * batch * context * costs.kv_values(self._part) / self._bandwidth
        return products + attention + self._sums(batch) * (not question.decode_tokens_per_second)

    def token_seconds(self, batch: float) -> float:
        """Between two tokens of one answer: a step, and its share of others' openings."""
        openings = batch * self.opening_seconds / self.question.output_tokens
        return self.step_seconds(max(1, batch)) + openings

    def rate_at(self, batch: float) -> float:
        """Little's law."""
        return batch / (self.question.output_tokens * self.token_seconds(batch))

    @cached_property
    def capacity(self) -> Capacity:
        question = self.question
        context = question.prompt_tokens + question.output_tokens
        goal = (question.goal_per_token_ms or math.inf) / 1e3
        batch: float
        batch, limit = min(
            (self.kv_tokens // context, "its KV cache"), (question.max_num_seqs, "--max-num-seqs")
        )
        while batch and self.token_seconds(batch) > goal:
            batch, limit = batch - 1, "the goal for each token"
            if not batch:  # short answers can still meet it on a decoder that is often idle
                spare = max(0, goal - self.step_seconds(1))
                batch = spare * question.output_tokens / self.opening_seconds
                break
        rate = self.rate_at(batch) if batch else 0
        if rate * self.opening_seconds > 0.5:
            limit = "prefill"
        if not self.shares and rate * question.wire_seconds > 1:
            rate, limit = 1 / question.wire_seconds, "its network"
        return Capacity(rate, limit)

    def batch_at(self, rate: float) -> float:
        """How many answers run at once, at a rate within its capacity."""
        low, high = 0.0, float(self.question.max_num_seqs)
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if self.rate_at(middle) < rate else (low, middle)
        return high

    @cached_property
    def _flops(self) -> float:
        if rate := self.question.prefill_tokens_per_second:
            return costs.prefill_flops(self._part, MEASURED_PROMPT) * rate / MEASURED_PROMPT
        assert self.question.gpu
        return FLOPS_REACHED * self.question.gpu.flops

    @cached_property
    def _bandwidth(self) -> float:
        if rate := self.question.decode_tokens_per_second:
            return ITEMSIZE * costs.step_weights(self._part) * rate
        assert self.question.gpu
        return BANDWIDTH_REACHED * self.question.gpu.bandwidth

    def _sums(self, tokens: float) -> float:
        """Two all-reduces in each layer, around a ring. Measured rates have them already."""
        gpu, ranks = self.question.gpu, self.ranks
        if not gpu or ranks == 1:
            return 0
        link = min(
            gpu.link, hardware.BETWEEN_NODES if ranks > self.question.gpus_per_node else math.inf
        )
        sent = 2 * (ranks - 1) / ranks * tokens * self._part.width * ITEMSIZE
        return (
            2 * self._part.layers * (hardware.ALL_REDUCE_SECONDS + sent / link / BANDWIDTH_REACHED)
        )
