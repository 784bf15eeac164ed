"""Finds the compiled kernels that this CPU can run, and binds them."""

import ctypes
import logging
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch  # first, so that the kernels join torch's OpenMP threads and start none of their own

from tilewire_kernels.native.sources import checksum

logger = logging.getLogger(__name__)

_POINTER, _INDEX = ctypes.c_void_p, ctypes.c_int64

# By torch's name for the CPU's vector level, widest first.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}
_VNNI, _WITH_BFLOAT16 = "avx512_vnni", ("avx512_zen5", "avx512_zen4", "avx512_bf16")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class NormStruct(ctypes.Structure):
    _fields_ = (*_fields(_POINTER, "weight bias"), ("epsilon", ctypes.c_float))


class LinearStruct(ctypes.Structure):
    _fields_ = (
        *_fields(_POINTER, "weights bias scale"),
        *_fields(_INDEX, "depth columns activation format"),
    )


class HeadsStruct(ctypes.Structure):
    _fields_ = (
        *_fields(_INDEX, "heads kv_heads head_dim"),
        *_fields(NormStruct, "query_norm key_norm"),
    )


class BatchStruct(ctypes.Structure):
    _fields_ = (
        *_fields(_POINTER, "rotation slots query_starts context_lengths block_tables"),
        *_fields(_INDEX, "table_width sequences causal"),
    )


class LayerStruct(ctypes.Structure):
    _fields_ = (
        *_fields(LinearStruct, "qkv out gate_up down"),
        ("heads", HeadsStruct),
        *_fields(NormStruct, "mlp_norm next_norm"),
    )


class DrawStruct(ctypes.Structure):
    _fields_ = (
        ("allowed", _POINTER),
        *_fields(_INDEX, "allowed_bytes top_k"),
        *_fields(ctypes.c_double, "gain top_p group_chance member_chance"),
    )


class NativeLibrary:
    """One build of the functions in exports.h. They check nothing: callers vouch for layouts."""

    def __init__(self, name: str, path: str) -> None:
        library = ctypes.CDLL(path)
        self.name = name
        self.lanes: int = library.tilewire_lanes()
        self.multiplies_bfloat16 = name in _WITH_BFLOAT16
        self.has_vnni = name in (_VNNI, *_WITH_BFLOAT16)
        self.crosses = bool(library.tilewire_crosses())  # its int16 sums: see int16.h
        self.int16_panels: int = library.tilewire_int16_panels()  # whose rows are read as one
        self.suits_cpu = bool(library.tilewire_suits_cpu())
        linear, norm, heads, batch, layers = map(
            ctypes.POINTER, (LinearStruct, NormStruct, HeadsStruct, BatchStruct, LayerStruct)
        )
        self.linear = library.tilewire_linear
        self.linear.argtypes = [linear] + [_POINTER] * 3 + [_INDEX] * 3
        self.squeezes = hasattr(library, "tilewire_squeeze")  # its weights: see squeezed.h
        if self.squeezes:
            self.squeeze = library.tilewire_squeeze
            self.squeeze.argtypes = [_POINTER, _POINTER, _INDEX]
        self.norm = library.tilewire_norm
        self.norm.argtypes = [norm] + [_POINTER] * 2 + [_INDEX] * 4
        self.attention = library.tilewire_attention
        self.attention.argtypes = [heads, batch] + [_POINTER] * 4 + [_INDEX]
        self.int16_tile_attention = library.tilewire_int16_tile_attention
        self.int16_tile_attention.argtypes = [_POINTER] * 2 + [_INDEX] * 4
        self.has_non_finite = library.tilewire_has_non_finite
        self.has_non_finite.argtypes = [_POINTER, _INDEX, _INDEX]
        self.draw = library.tilewire_draw
        self.draw.argtypes = [ctypes.POINTER(DrawStruct)] + [_POINTER] * 2 + [_INDEX] * 2
        self.stack = library.tilewire_stack
        self.stack.argtypes = [layers, _POINTER, batch, _POINTER, _POINTER, _INDEX, _INDEX]


@cache
def runnable_libraries() -> Sequence[NativeLibrary]:
    """Fastest first. Empty after an install without a compiler."""
    names = [*_BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))]
    if "avx512" in names and torch.cpu._is_vnni_supported():
        names.insert(0, _VNNI)
        if torch.cpu._is_avx512_bf16_supported():
            names[:0] = _WITH_BFLOAT16
    specs = {name: find_spec(f"{__package__}._{name}") for name in names}
    paths = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    built = [NativeLibrary(name, path) for name, path in paths.items() if _is_current(path)]
    if len(built) < len(paths):
        logger.warning(
            "native kernels that were built from other sources are not used; "
            "rebuild them with pip install --editable ."
        )
    return sorted(built, key=lambda library: not library.suits_cpu)


def _is_current(path: str) -> bool:
    """After a `git pull`, an older build would misread its arguments, and answers be garbled."""
    built_from = getattr(ctypes.CDLL(path), "tilewire_checksum", None)
    expected = checksum()
    return not expected or (built_from is not None and built_from() & 0xFFFFFFFF == expected)


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
