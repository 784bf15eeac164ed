"""Lays a linear layer's weights out in the order that the native products read them."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire_kernels import int8, int16
from tilewire_kernels.native.arena import Arena
from tilewire_kernels.native.library import NativeLibrary

_SLAB_VALUES = 1 << 19  # packed at a time, since the largest matrix sets a rank's peak memory
_LINE_WORDS = 16
_SQUEEZED_WORDS = 400  # for a group of 1,024 weights
SQUEEZED_WEIGHT_BYTES = 4 * _SQUEEZED_WORDS / 1024


class Format(IntEnum):
    """As in epilogue.h."""

    FLOATS = 0
    WIDENED_BFLOAT16 = 1
    BFLOAT16_PAIRS = 2
    INT8_QUADS = 3
    INT16_PAIRS = 4
    INT16_CROSSED = 5
    SQUEEZED_PAIRS = 6


def pack(
    parts: Sequence[Tensor], library: NativeLibrary, form: Format, arena: Arena
) -> tuple[Tensor, Format]:
    """Panels of 2 * lanes output columns: of one matrix, or half each of a gate and its values.

    Also returns their format, which is plain pairs for weights that are too varied to squeeze.
    """
    lanes, squeezed = library.lanes, form == Format.SQUEEZED_PAIRS
    abreast = library.int16_panels if form in (Format.INT16_PAIRS, Format.INT16_CROSSED) else 1
    (columns, depth), width = parts[0].shape, 2 * lanes * abreast
    each = width // len(parts)
    panels, slab = -(-columns // each), max(1, _SLAB_VALUES // (width * depth))
    packed = torch.empty(0)
    for first in range(0, panels, slab):
        pieces = [part[first * each : (first + slab) * each] for part in parts]
        pieces = [pad(piece, (0, 0, 0, -len(piece) % each)) for piece in pieces]
        joined = torch.cat([p.reshape(-1, each // abreast, depth) for p in pieces], dim=1)
        words = _as_words(joined.view(-1, width, depth), lanes, form).transpose(1, 2)
        if not first:
            shape = (
                (words.shape[1] // _LINE_WORDS, _SQUEEZED_WORDS) if squeezed else words.shape[1:]
            )
            packed = arena.words(panels, *shape)
        room = packed[first : first + slab]
        if not squeezed:
            room.copy_(words)
        elif not _squeeze(words.contiguous(), room, library):
            arena.take_back_last()
            return pack(parts, library, Format.BFLOAT16_PAIRS, arena)
    return packed, form


def _squeeze(words: Tensor, room: Tensor, library: NativeLibrary) -> bool:
    return bool(library.squeeze(words.data_ptr(), room.data_ptr(), room.shape[:2].numel()))


def _as_words(panels: Tensor, lanes: int, form: Format) -> Tensor:
    """From [panels, columns, depth] to int32 [panels, words in a panel's row, rows]."""
    match form:
        case Format.FLOATS:
            return panels.float().view(torch.int32)
        case Format.WIDENED_BFLOAT16:  # a word holds columns j and j + lanes
            return torch.stack(panels.bfloat16().chunk(2, dim=1), dim=3).view(torch.int32)[..., 0]
        case Format.BFLOAT16_PAIRS | Format.SQUEEZED_PAIRS:
            padding = -panels.shape[2] % (2 * _LINE_WORDS)
            return pad(panels.bfloat16(), (0, padding)).view(torch.int32)
        case Format.INT8_QUADS:  # each group's words, then its scale
            values, scales = int8.quantize(pad(panels, (0, -panels.shape[2] % int8.GROUP)))
            quads = values.add_(128).to(torch.uint8).view(torch.int32)
            return torch.cat([quads, scales.view(torch.int32)], dim=3).flatten(2)
        case Format.INT16_PAIRS | Format.INT16_CROSSED:
            groups = pad(panels, (0, -panels.shape[2] % (2 * lanes))).split(int16.GROUP, dim=2)
            crossed = form == Format.INT16_CROSSED
            return torch.cat([r for g in groups for r in _int16_rows(g, lanes, crossed)], dim=2)


def _int16_rows(group: Tensor, lanes: int, crossed: bool) -> Iterator[Tensor]:
    """As in int16_rounding.h: the scale, any surplus, then words of depths j and j + lanes."""
    values, scales = int16.quantize(group)
    yield scales.view(torch.int32)
    if crossed:
        whole = values.int()
        yield (whole[..., ::2] * whole[..., 1::2]).sum(2, keepdim=True, dtype=torch.int32)
    yield values.to(torch.int16).unflatten(2, (-1, 2, lanes)).mT.flatten(2).view(torch.int32)
