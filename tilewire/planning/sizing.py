"""The fewest replicas that carry a workload within its goals."""

import math
from dataclasses import dataclass, replace

from tilewire.planning import hardware
from tilewire.planning.question import PlanError, Question
from tilewire.planning.replicas import Decoder, encoder_bytes, encoder_capacity, tower_seconds

_SIZES = (1, 2, 4, 8, 16)


def _mean_wait(rate: float, seconds: float) -> float:
    """In an M/D/1 queue."""
    return rate * seconds**2 / (2 * (1 - rate * seconds))


@dataclass(frozen=True)
class Fleet:
    decoder: Decoder
    decoders: int
    encoders: int  # on GPUs of their own

    @property
    def decoder_gpus(self) -> int:
        return self.decoders * self.decoder.ranks

    @property
    def gpus(self) -> int:
        return self.decoder_gpus + self.encoders

    @property
    def first_token_seconds(self) -> float:
        decoder, question = self.decoder, self.decoder.question
        seconds = _unloaded_first_token(decoder)
        seconds += _mean_wait(question.request_rate / self.decoders, decoder.opening_seconds)
        if self.encoders:
            busy = 1 / encoder_capacity(question).requests_per_second
            seconds += _mean_wait(question.request_rate / self.encoders, busy)
        return seconds

    @property
    def batch(self) -> float:
        return self.decoder.batch_at(self.decoder.question.request_rate / self.decoders)

    @property
    def token_seconds(self) -> float:
        return self.decoder.token_seconds(self.batch)


@dataclass(frozen=True)
class Plan:
    question: Question
    candidates: list[Decoder]
    apart: Fleet
    sharing: Fleet | None  # the best with encoders on the decoders' GPUs

    @property
    def gateway_seconds(self) -> float:
        """Of one core, for each request."""
        question = self.question
        image = hardware.GATEWAY_MEGAPIXEL * question.megapixels
        return hardware.GATEWAY_REQUEST + image + hardware.GATEWAY_TOKEN * question.output_tokens

    @property
    def gateways(self) -> int:
        """At least two, as they cost no GPU."""
        return max(2, _replicas(self.question, 1 / self.gateway_seconds))

    @property
    def cutting_seconds(self) -> float:
        """Of one core, to decode and resize a request's images."""
        question = self.question
        tiles = question.tiles * question.model.tiling.tile_size**2 / 1e6
        return hardware.CUTTING_MEGAPIXEL * (question.megapixels + tiles)

    @property
    def encoder_cores(self) -> int:
        """Enough to cut images as fast as it encodes them, and one for its loop."""
        if not self.apart.encoders:
            return 1
        rate = encoder_capacity(self.question).requests_per_second
        return 1 + math.ceil(rate * self.cutting_seconds)


def make_plan(question: Question) -> Plan:
    _check(question)
    sizes = [question.tensor_parallel_size] if question.tensor_parallel_size else _sizes(question)
    candidates = [Decoder(question, ranks) for ranks in sizes]
    if not (apart := _cheapest(candidates)):
        raise PlanError(_why_none(candidates))
    sharers = [replace(d, shares=True) for d in candidates if d.ranks <= question.gpus_per_node]
    can_share = question.tiles and (question.gpu or not question.encoder_gpu)
    return Plan(question, candidates, apart, _cheapest(sharers) if can_share else None)


def _check(question: Question) -> None:
    needed, most = question.prompt_tokens + question.output_tokens, question.longest_context
    if most > (reach := question.model.language.max_positions):
        raise PlanError(f"--max-model-len is {most:,}, but the model reaches {reach:,}; lower it")
    if needed > most:
        raise PlanError(
            f"a request needs {needed:,} tokens but the limit is {most:,}; lower --images, "
            "--max-dynamic-patch or --output-tokens, or raise --max-model-len"
        )
    if question.tiles and (gpu := question.encoder_gpu) and encoder_bytes(question) > gpu.memory:
        raise PlanError(
            f"an encoder needs {encoder_bytes(question) / hardware.GIB:.1f} GiB, more than one "
            f"{gpu.name} has; choose another --encoder-gpu"
        )
    if (ranks := question.tensor_parallel_size) and not _fills_nodes(question, ranks):
        raise PlanError(
            f"--tensor-parallel-size {ranks} does not split evenly over nodes of "
            f"{question.gpus_per_node} GPUs; change it or --gpus-per-node"
        )


def _fills_nodes(question: Question, ranks: int) -> bool:
    return ranks % math.ceil(ranks / question.gpus_per_node) == 0


def _sizes(question: Question) -> list[int]:
    if question.prefill_tokens_per_second or question.decode_tokens_per_second:
        return [1]  # a measured rate holds for one size
    heads = question.model.language.heads
    return [ranks for ranks in _SIZES if ranks <= heads and _fills_nodes(question, ranks)]


def _replicas(question: Question, capacity: float) -> int:
    return math.ceil(question.request_rate / (question.utilization * capacity))


def _unloaded_first_token(decoder: Decoder) -> float:
    question = decoder.question
    if decoder.shares:
        return tower_seconds(question, question.gpu) + decoder.prefill_seconds
    tower = tower_seconds(question, question.encoder_gpu) if question.tiles else 0
    return tower + question.wire_seconds + decoder.prefill_seconds


def _cheapest(decoders: list[Decoder]) -> Fleet | None:
    return min(filter(None, map(_size, decoders)), key=lambda fleet: fleet.gpus, default=None)


def _size(decoder: Decoder) -> Fleet | None:
    question = decoder.question
    goal = (question.goal_first_token_ms or math.inf) / 1e3
    if (
        not (decoder.fits and decoder.capacity.requests_per_second)
        or _unloaded_first_token(decoder) >= goal
    ):
        return None
    encoders = 0
    if question.tiles and not decoder.shares:
        encoders = _replicas(question, encoder_capacity(question).requests_per_second)
    fleet = Fleet(decoder, _replicas(question, decoder.capacity.requests_per_second), encoders)
    while (now := fleet.first_token_seconds) > goal:
        # By a hundredth at a time, where a GPU shortens the queues most.
        larger = [replace(fleet, decoders=math.ceil(1.01 * fleet.decoders))]
        larger += [replace(fleet, encoders=math.ceil(1.01 * fleet.encoders))] * bool(encoders)
        gains = [(now - each.first_token_seconds) / (each.gpus - fleet.gpus) for each in larger]
        fleet = larger[gains.index(max(gains))]
    return fleet


def _why_none(candidates: list[Decoder]) -> str:
    question, largest = candidates[0].question, candidates[-1]
    if not (fitting := [decoder for decoder in candidates if decoder.fits]):
        asked = question.kv_cache_memory_bytes
        if asked and question.gpu and asked > largest.room_bytes > 0:
            return (
                f"at TP {largest.ranks}, a rank has {largest.room_bytes / hardware.GIB:.1f} GiB "
                "left for its KV cache; lower --kv-cache-memory-bytes or choose a larger --gpu"
            )
        if asked and (largest.kv_tokens or not question.gpu):
            return (
                f"at TP {largest.ranks}, --kv-cache-memory-bytes holds {largest.kv_tokens:,} "
                f"tokens, but one request may need {question.longest_context:,}; raise it or "
                "lower --max-model-len"
            )
        return (
            f"at TP {largest.ranks}, a rank's {largest.weight_bytes / hardware.GIB:.1f} GiB of "
            f"weights leave a KV cache of {largest.kv_tokens:,} tokens, but one request may need "
            f"{question.longest_context:,}; raise --tensor-parallel-size, choose a larger --gpu or "
            "lower --max-model-len"
        )
    if not (quick := [decoder for decoder in fitting if decoder.capacity.requests_per_second]):
        best = 1e3 * min(decoder.step_seconds(1) for decoder in fitting)
        return f"a token takes {best:,.1f} ms at best; raise --goal-per-token-ms or change --gpu"
    best = 1e3 * min(map(_unloaded_first_token, quick))
    return (
        f"even an idle fleet takes {best:,.0f} ms to the first token; raise --goal-first-token-ms, "
        "lower --max-dynamic-patch or choose faster GPUs"
    )
