"""From a step's logits to its tokens, on the logits' device, with one transfer back to the host.

What differs between requests is gathered on the host into short index lists, so the number of
kernels does not grow with the batch, and the host never waits for a value.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilewire.hashing import digest
from tilewire.sampling import Sampling
from tilewire.v1.inference_pb2 import Logprob, TokenLogprobs
from tilewire_decoder.adjustments import Adjustments
from tilewire_kernels.transfers import Transfers

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_NUCLEUS_GUESS = 256  # top-p seldom reaches further, and on a CPU a full sort costs a whole step
_GROUP = 256  # a draw picks a group of tokens, then one of them: one long running sum is slow


@dataclass(slots=True)  # a step makes hundreds, and frozen ones take four times as long
class Row:
    """What decides one request's next token, apart from the logits."""

    sampling: Sampling
    position: int  # in the answer
    vocabulary: int | None = None
    allowed: NDArray[np.uint8] | None = None  # a bit for each token, lowest first
    adjustments: Adjustments | None = None


@dataclass(slots=True)
class Sample:
    token: int
    logprobs: TokenLogprobs | None = None


@dataclass(frozen=True)
class Samples:
    tokens: Tensor  # on the device, where the next step can use them at once
    wait: Callable[[], list[Sample | None]]  # None for a row with non-finite logits


def heaviest_row(vocabulary: int) -> Row:
    """One that takes every path through `sample`, for the warm-up."""
    sampling = Sampling(
        max_tokens=1,
        min_tokens=1,
        top_k=vocabulary - 1,
        top_p=0.9,
        repetition_penalty=2,
        stop_token_ids=frozenset({1}),
        logprobs=1,
    )
    return Row(sampling, 0, vocabulary - 1, np.ones(1, np.uint8), Adjustments(sampling, [0], 1))


def sample(logits: Tensor, rows: Sequence[Row], transfers: Transfers) -> Samples:
    """`logits` is [rows, vocabulary], and may be changed."""
    logits = logits.float().contiguous()
    finite = logits.sum(1).isfinite()
    sizes = [row.vocabulary or logits.shape[1] for row in rows]
    if min(sizes) < logits.shape[1]:
        ids = torch.arange(min(sizes), logits.shape[1], device=logits.device)
        logits[:, min(sizes) :].masked_fill_(ids >= transfers.upload(sizes)[:, None], -math.inf)

    wanted = [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]
    logprobs = logits.log_softmax(1) if wanted else None
    _adjust(logits, rows, transfers)
    _constrain(logits, rows, transfers)
    tokens = _choose(logits, rows, transfers)

    columns = [tokens[:, None], finite[:, None]]
    if logprobs is not None:
        top = logprobs.topk(min(max(wanted), *sizes))
        columns += [logprobs.gather(1, tokens[:, None]), top.indices, top.values]
    # float32 holds any token id exactly.
    table = transfers.download(torch.cat([column.float() for column in columns], dim=1))
    return Samples(tokens, lambda: list(map(_read, rows, table().tolist())))


def _read(row: Row, values: list[float]) -> Sample | None:
    token, finite, count = int(values[0]), values[1], row.sampling.logprobs
    if not finite:
        return None
    if count is None:
        return Sample(token)
    split = 3 + (len(values) - 3) // 2
    top = zip(values[3:split][:count], values[split:], strict=False)
    return Sample(
        token,
        TokenLogprobs(
            chosen=Logprob(token_id=token, logprob=values[2]),
            top=[Logprob(token_id=int(id_), logprob=value) for id_, value in top],
        ),
    )


def _adjust(logits: Tensor, rows: Sequence[Row], transfers: Transfers) -> None:
    flat, width = logits.view(-1), logits.shape[1]
    tables = {width * i: row.adjustments for i, row in enumerate(rows) if row.adjustments}

    def places(tokens: Sequence["array[int]"]) -> Tensor:
        firsts = np.repeat(list(tables), [*map(len, tokens)])
        return transfers.upload(firsts + np.concatenate(tokens))

    if any(tokens := [table.tokens for table in tables.values()]):
        seen = places(tokens)
        columns = [t.penalties for t in tables.values()], [t.shifts for t in tables.values()]
        penalties, shifts = transfers.upload([*map(np.concatenate, columns)], np.float32)
        scores = flat[seen]
        scores = torch.where(scores > 0, scores / penalties, scores * penalties)
        flat.scatter_(0, seen, scores + shifts)
    if any(banned := [table.banned for table in tables.values()]):
        flat.index_fill_(0, places(banned), -math.inf)


def _constrain(logits: Tensor, rows: Sequence[Row], transfers: Transfers) -> None:
    if masks := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}:
        packed = np.zeros((len(masks), -(-logits.shape[1] // 8)), np.uint8)
        for target, mask in zip(packed, masks.values(), strict=True):
            target[: len(mask)] = mask[: len(target)]
        bit_values = transfers.upload(1 << np.arange(8), np.uint8)
        bits = (transfers.upload(packed, np.uint8)[:, :, None] & bit_values).flatten(1)
        which = transfers.upload(list(masks))
        kept = logits[which].masked_fill_(bits[:, : logits.shape[1]] == 0, -math.inf)
        logits.index_copy_(0, which, kept)


def _choose(logits: Tensor, rows: Sequence[Row], transfers: Transfers) -> Tensor:
    # On a CPU numpy's is vectorized, and torch's takes a tenth of a step of many decodes.
    tokens = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    drawn = {i: row for i, row in enumerate(rows) if row.sampling.temperature >= _GREEDY_BELOW}
    if not drawn:
        return tokens
    which, settings = transfers.upload(list(drawn)), [row.sampling for row in drawn.values()]
    scores = logits[which].sub_(logits.gather(1, tokens[:, None])[which])
    _keep_top_k(scores, [each.top_k for each in settings], transfers)
    # The floor keeps -inf from being multiplied by 0.
    gains = [[max(1 / each.temperature, 1e-30)] for each in settings]
    weights = scores.mul_(transfers.upload(gains, np.float32)).exp_()
    _keep_top_p(weights, [each.top_p for each in settings], transfers)

    uniform = transfers.upload([_uniform_pair(row) for row in drawn.values()], np.float64)
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _GROUP))
    groups = padded.view(len(drawn), -1, _GROUP)
    group = _pick(groups.sum(2), uniform[:, :1])
    member = _pick(groups.gather(1, group[:, :, None].expand(-1, 1, _GROUP))[:, 0], uniform[:, 1:])
    return tokens.index_copy_(
        0, which, (group * _GROUP + member)[:, 0].clamp(max=len(logits.T) - 1)
    )


def _uniform_pair(row: Row) -> list[float]:
    """In (0, 1]. No generator's state, so batching, preemption and failover cannot disturb them."""
    noise = digest(row.sampling.seed, row.position)
    return [(int.from_bytes(part) + 1) / 2**48 for part in (noise[:6], noise[6:12])]


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """Always a valid index, also for NaN weights, whose row fails anyway."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return (cumulative < cumulative[:, -1:] * uniform).sum(1, keepdim=True)


def _keep_top_k(scores: Tensor, counts: Sequence[int], transfers: Transfers) -> None:
    counts = [count if 0 < count < scores.shape[1] else 0 for count in counts]
    if most := max(counts):
        ranks = transfers.upload(counts)[:, None]
        least = scores.topk(most).values.gather(1, (ranks - 1).clamp(min=0))
        scores.masked_fill_((scores < least) & (ranks > 0), -math.inf)


def _keep_top_p(weights: Tensor, shares: Sequence[float], transfers: Transfers) -> None:
    if not (limited := {index: share for index, share in enumerate(shares) if share < 1}):
        return
    which = transfers.upload(list(limited))
    own = weights[which]
    mass = own.sum(1, keepdim=True) * transfers.upload([*limited.values()], np.float32)[:, None]
    heaviest = _heaviest(own, mass)
    last = (heaviest.cumsum(1)[:, :-1] < mass).sum(1, keepdim=True)
    weights.index_copy_(0, which, own.masked_fill_(own < heaviest.gather(1, last), 0))


def _heaviest(weights: Tensor, mass: Tensor) -> Tensor:
    """Each row's largest weights in order, enough of them to reach its `mass`."""
    if weights.is_cpu:  # where looking at a value costs no wait
        guess = weights.topk(min(_NUCLEUS_GUESS, weights.shape[1])).values
        if (guess.sum(1, keepdim=True) >= mass).all():
            return guess
    return weights.sort(descending=True).values
