"""Rotary position embedding: the angles, under each way of scaling them."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewire.model.description import Language


def rotations(spec: Language, positions: int) -> Tensor:
    """float32 [positions, head_dim]: cosines, then sines."""
    frequencies, gain = _frequencies(spec.rope, spec.head_dim, positions)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    gain = spec.rope.get("attention_factor", gain)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain)


def _frequencies(rope: dict[str, Any], head_dim: int, positions: int) -> tuple[Tensor, float]:
    periods = rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)  # over 2 pi
    plain, factor, trained = 1 / periods, rope["factor"], rope["original_max_position_embeddings"]
    stretch = math.log(max(1, factor))
    match rope["rope_type"]:
        case "linear":
            return plain / factor, 1
        case "llama3":  # slow pairs are stretched, fast ones are kept, the rest are blended
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = (trained * plain / math.tau - low) / (high - low)
            return torch.lerp(plain / factor, plain, kept.clamp(0, 1)), 1
        case "yarn":  # the same idea, blended by a pair's index
            first, last = (
                head_dim / 2 * math.log(trained / turns / math.tau, rope["rope_theta"])
                for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
            )
            if rope.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            stretched = (torch.arange(head_dim // 2) - first) / max(last - first, 1e-3)
            return torch.lerp(plain, plain / factor, stretched.clamp(0, 1)), 1 + 0.1 * stretch
        case "longrope":  # one set for the whole deployment, or cached blocks would mix both
            factors = torch.tensor(rope["long_factor" if positions > trained else "short_factor"])
            return 1 / (factors * periods), math.sqrt(1 + stretch / math.log(trained))
    return plain, 1
