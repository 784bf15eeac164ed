"""What a plan is asked."""

from dataclasses import dataclass
from functools import cached_property

from tilewire.model.description import Description
from tilewire.planning.hardware import Gpu
from tilewire.tiles import Size

MEASURED_PROMPT = 1024  # tokens in the prompt that a measured prefill rate is for
ITEMSIZE = 2


class PlanError(Exception):
    """No fleet can do what was asked."""


@dataclass(frozen=True)
class Question:
    model: Description
    gpu: Gpu | None  # None is a CPU, whose rates must all be measured
    encoder_gpu: Gpu | None
    gpus_per_node: int
    network_gbps: float
    tensor_parallel_size: int | None
    max_model_len: int | None
    max_num_seqs: int
    kv_cache_memory_bytes: int | None

    request_rate: float
    images: int
    image_size: Size
    max_dynamic_patch: int | None
    text_tokens: int
    output_tokens: int
    goal_first_token_ms: float | None
    goal_per_token_ms: float | None
    utilization: float

    # Measured, of one replica.
    tiles_per_second: float | None
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None

    @cached_property
    def tiles(self) -> int:
        tiling = self.model.tiling
        budget = self.max_dynamic_patch or tiling.max_dynamic_patch
        return self.images * tiling.plan(self.image_size, budget).tiles

    @property
    def prompt_tokens(self) -> int:
        return self.tiles * self.model.tiling.rows_per_tile + self.text_tokens

    @property
    def longest_context(self) -> int:
        return self.max_model_len or self.model.language.default_positions

    @property
    def embedding_bytes(self) -> int:
        return self.tiles * self.model.tiling.rows_per_tile * self.model.language.width * ITEMSIZE

    @property
    def wire_seconds(self) -> float:
        return 8 * self.embedding_bytes / (1e9 * self.network_gbps)

    @property
    def megapixels(self) -> float:
        return self.images * self.image_size[0] * self.image_size[1] / 1e6
