"""The least arithmetic and memory traffic that each piece of work needs."""

from tilewire.model.description import Description, Language


def _layer_weights(spec: Language) -> int:
    heads = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    return spec.width * (heads + 3 * spec.mlp_width)


def decode_bytes(spec: Language, batch: int, context: int, itemsize: int) -> int:
    cache = batch * context * 2 * spec.kv_heads * spec.head_dim
    return itemsize * (spec.layers * (_layer_weights(spec) + cache) + spec.vocabulary * spec.width)


def prefill_flops(spec: Language, tokens: int) -> int:
    """Matrix products only, with the causal half of the attention."""
    return 2 * tokens * spec.layers * (_layer_weights(spec) + spec.heads * spec.head_dim * tokens)


def tower_flops(model: Description, tiles: int) -> int:
    tower = model.tower
    patches = (model.tiling.tile_size // tower.patch_size) ** 2
    layer = tower.width * (4 * tower.width + 2 * tower.mlp_width + 2 * patches)
    ends = tower.width * (3 * tower.patch_size**2 + model.language.width)
    return 2 * tiles * patches * (tower.used_layers * layer + ends)
