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
from tilewire_kernels.drawing import Draw
from tilewire_kernels.reference import Kernels
from tilewire_kernels.transfers import Transfers

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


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


def sample(logits: Tensor, rows: Sequence[Row], kernels: Kernels) -> Samples:
    """`logits` is [rows, vocabulary], and may be changed."""
    logits, transfers = logits.float().contiguous(), kernels.transfers
    finite = logits.sum(1).isfinite()
    sizes = [row.vocabulary or logits.shape[1] for row in rows]
    if min(sizes) < logits.shape[1]:
        ids = torch.arange(min(sizes), logits.shape[1], device=logits.device)
        logits[:, min(sizes) :].masked_fill_(ids >= transfers.upload(sizes)[:, None], -math.inf)

    wanted = [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]
    logprobs = logits.log_softmax(1) if wanted else None
    _adjust(logits, rows, transfers)
    tokens = kernels.draw(logits, [*map(_draw, rows)])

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


def _draw(row: Row) -> Draw:
    sampling = row.sampling
    if sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1:
        return Draw(row.allowed)
    gain = max(1 / sampling.temperature, 1e-30)  # the floor keeps -inf from being multiplied by 0
    # No generator's state, so batching, preemption and failover cannot disturb the chances.
    noise = digest(sampling.seed, row.position)
    chances = [(int.from_bytes(part) + 1) / 2**48 for part in (noise[:6], noise[6:12])]
    return Draw(row.allowed, gain, sampling.top_k, sampling.top_p, *chances)
