"""The heads' norms, the rotation and the write to the KV cache, in one pass over each token."""

import triton
import triton.language as tl
from torch import Tensor

from tilewire_kernels.paging import BLOCK_SIZE, KvCache
from tilewire_kernels.reference import HeadNorms

_HEADS_AT_ONCE = 16


@triton.jit
def _norm_weights(
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    dims: tl.tensor,
    real: tl.tensor,
    is_query: tl.tensor,
) -> tl.tensor:
    queries, keys = tl.load(query_norm + dims, real, 0), tl.load(key_norm + dims, real, 0)
    return tl.where(is_query, queries, keys).to(tl.float32)


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def _rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]  # queries, keys, then values
    dims = tl.arange(0, PADDED_HALF)[None, :]
    real = dims < HALF
    inside = real & (head < heads + 2 * kv_heads)
    is_query, is_value = head < heads, head >= heads + kv_heads

    source = qkv + (token * (heads + 2 * kv_heads) + head) * (2 * HALF) + dims
    raw_low, raw_high = tl.load(source, inside, 0), tl.load(source + HALF, inside, 0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm is not None:
        gain = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= gain * _norm_weights(query_norm, key_norm, dims, real, is_query)
        high *= gain * _norm_weights(query_norm, key_norm, dims + HALF, real, is_query)
    angles = rotation + token * (2 * HALF) + dims
    cos, sin = tl.load(angles, real, 0), tl.load(angles + HALF, real, 0)
    low, high = low * cos - high * sin, high * cos + low * sin

    tl.store(source, low, inside & is_query)
    tl.store(source + HALF, high, inside & is_query)
    slot = tl.load(slots + token)
    kv_head = head - heads - tl.where(is_value, kv_heads, 0)
    place = ((slot // BLOCK * kv_heads + kv_head) * BLOCK + slot % BLOCK) * (2 * HALF) + dims
    is_key = real & (head >= heads) & (head < heads + kv_heads)
    tl.store(keys + place, low, is_key)
    tl.store(keys + place + HALF, high, is_key)
    tl.store(values + place, raw_low, inside & is_value)
    tl.store(values + place + HALF, raw_high, inside & is_value)


def rotate_and_store(
    qkv: Tensor, rotation: Tensor, cache: KvCache, slots: Tensor, norms: HeadNorms | None
) -> Tensor:
    all_heads: Tensor = qkv.contiguous().unflatten(1, (-1, cache.head_dim))
    tokens, count, _ = all_heads.shape
    heads, half = count - 2 * cache.kv_heads, cache.head_dim // 2
    _rotate_and_store[tokens, triton.cdiv(count, _HEADS_AT_ONCE)](
        all_heads,
        rotation.contiguous(),
        slots,
        cache.keys,
        cache.values,
        norms and norms.query,
        norms and norms.key,
        float(norms.epsilon if norms else 0),
        heads,
        cache.kv_heads,
        HALF=half,
        PADDED_HALF=triton.next_power_of_2(half),
        HEADS=_HEADS_AT_ONCE,
        BLOCK=BLOCK_SIZE,
    )
    return all_heads[:, :heads]
