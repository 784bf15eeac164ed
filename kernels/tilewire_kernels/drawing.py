"""Each row's token from its logits, in plain torch on any device. The host waits for no value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilewire_kernels.transfers import Transfers

_NUCLEUS_GUESS = 256  # tokens that top-p is tried on before a whole row is sorted
_GROUP = 256  # a draw picks a group of tokens, then one of them: one long running sum is slow


@dataclass(slots=True)
class Draw:
    """How one row's token is chosen, in the fields' order.

    Tokens that tie at a cut all stay, unless one token reaches `top_p`: then it is the greedy one.
    """

    allowed: NDArray[np.uint8] | None = None  # a bit for each token, lowest first; may be short
    gain: float = 0  # 1 / temperature, or 0 for the first of the likeliest tokens
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    group_chance: float = 1  # both in (0, 1]
    member_chance: float = 1


def draw_tokens(logits: Tensor, draws: Sequence[Draw], transfers: Transfers) -> Tensor:
    _constrain(logits, draws, transfers)
    # On a CPU numpy's is vectorized, and torch's takes a tenth of a step of many decodes.
    tokens = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    if not (by_chance := {index: draw for index, draw in enumerate(draws) if draw.gain}):
        return tokens
    which, own = transfers.upload(list(by_chance)), by_chance.values()
    scores, likeliest = logits[which], tokens[which][:, None]
    scores.sub_(scores.gather(1, likeliest))
    _keep_top_k(scores, [draw.top_k for draw in own], transfers)
    weights = scores.mul_(transfers.upload([[draw.gain] for draw in own], np.float32)).exp_()
    _keep_top_p(weights, likeliest, [draw.top_p for draw in own], transfers)

    chances = transfers.upload([[d.group_chance, d.member_chance] for d in own], np.float64)
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _GROUP))
    groups = padded.view(len(own), -1, _GROUP)
    group = _pick(groups.sum(2), chances[:, :1])
    member = _pick(groups.gather(1, group[:, :, None].expand(-1, 1, _GROUP))[:, 0], chances[:, 1:])
    drawn = (group * _GROUP + member)[:, 0].clamp(max=logits.shape[1] - 1)
    return tokens.index_copy_(0, which, drawn)


def _constrain(logits: Tensor, draws: Sequence[Draw], transfers: Transfers) -> None:
    if masks := {i: draw.allowed for i, draw in enumerate(draws) if draw.allowed is not None}:
        packed = np.zeros((len(masks), -(-logits.shape[1] // 8)), np.uint8)
        for target, mask in zip(packed, masks.values(), strict=True):
            target[: len(mask)] = mask[: len(target)]
        bit_values = transfers.upload(1 << np.arange(8), np.uint8)
        bits = (transfers.upload(packed, np.uint8)[:, :, None] & bit_values).flatten(1)
        which = transfers.upload(list(masks))
        kept = logits[which].masked_fill_(bits[:, : logits.shape[1]] == 0, -math.inf)
        logits.index_copy_(0, which, kept)


def _keep_top_k(scores: Tensor, counts: Sequence[int], transfers: Transfers) -> None:
    counts = [count if 0 < count < scores.shape[1] else 0 for count in counts]
    if most := max(counts):
        ranks = transfers.upload(counts)[:, None]
        least = scores.topk(most).values.gather(1, (ranks - 1).clamp(min=0))
        scores.masked_fill_((scores < least) & (ranks > 0), -math.inf)


def _keep_top_p(
    weights: Tensor, likeliest: Tensor, shares: Sequence[float], transfers: Transfers
) -> None:
    if not (limited := {index: share for index, share in enumerate(shares) if share < 1}):
        return
    which = transfers.upload(list(limited))
    own = weights[which]
    mass = own.sum(1, keepdim=True) * transfers.upload([*limited.values()], np.float32)[:, None]
    heaviest = _heaviest(own, mass)
    last = (heaviest.cumsum(1)[:, :-1] < mass).sum(1, keepdim=True)
    own.masked_fill_(own < heaviest.gather(1, last).masked_fill_(last == 0, math.inf), 0)
    weights.index_copy_(0, which, own.scatter_(1, likeliest[which], 1))


def _heaviest(weights: Tensor, mass: Tensor) -> Tensor:
    """Each row's largest weights in order, enough of them to reach its `mass`."""
    if not weights.is_cpu:  # where looking at a value would cost a wait
        return weights.sort(descending=True).values
    guess = weights.topk(min(_NUCLEUS_GUESS, weights.shape[1])).values
    if (guess.sum(1, keepdim=True) >= mass).all():
        return guess
    return torch.from_numpy(np.sort(weights.numpy())).flip(1)  # torch's takes a whole step


def _pick(weights: Tensor, chances: Tensor) -> Tensor:
    """Always a valid index, also for NaN weights, whose row fails anyway."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return (cumulative < cumulative[:, -1:] * chances).sum(1, keepdim=True)
