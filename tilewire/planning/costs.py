"""The least arithmetic, memory and memory traffic that each piece of work needs."""

from math import prod

from tilewire.model.description import Description, Language
from tilewire.model.tensors import vision_sources


def _layer_weights(spec: Language) -> int:
    heads = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    return spec.width * (heads + 3 * spec.mlp_width)


def step_weights(spec: Language) -> int:
    """Those that every step multiplies by: all but the embedding table."""
    return spec.layers * _layer_weights(spec) + spec.vocabulary * spec.width


def language_weights(spec: Language) -> int:
    """With an embedding table of its own, which some small models share with their head."""
    return step_weights(spec) + spec.vocabulary * spec.width


def tower_weights(model: Description) -> int:
    return sum(prod(s.shape) for s in {s.name: s for s in vision_sources(model).values()}.values())


def kv_values(spec: Language) -> int:
    """For each token."""
    return spec.layers * 2 * spec.kv_heads * spec.head_dim


def decode_bytes(spec: Language, batch: int, context: int, itemsize: int) -> int:
    return itemsize * (step_weights(spec) + batch * context * kv_values(spec))


def prefill_flops(spec: Language, tokens: int) -> int:
    """Matrix products only, with the causal half of the attention."""
    return 2 * tokens * spec.layers * (_layer_weights(spec) + spec.heads * spec.head_dim * tokens)


def tower_flops(model: Description, tiles: int) -> int:
    tower = model.tower
    patches = (model.tiling.tile_size // tower.patch_size) ** 2
    layer = tower.width * (4 * tower.width + 2 * tower.mlp_width + 2 * patches)
    ends = tower.width * (3 * tower.patch_size**2 + model.language.width)
    return 2 * tiles * patches * (tower.used_layers * layer + ends)
