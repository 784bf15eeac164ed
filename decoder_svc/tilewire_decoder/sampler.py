"""From one request's logits to its next token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewire.sampling import Sampling
from tilewire.tiles import digest

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_NUCLEUS_GUESS = 256  # top-p seldom reaches further, and a full sort costs as much as a step


def sample(logits: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> int:
    """`logits` is float32 [vocabulary], finite, and may be changed."""
    position = len(tokens) - prompt_length
    _penalize(logits, sampling, tokens, prompt_length)
    if position < sampling.min_tokens:
        logits[list(sampling.stop_token_ids)] = -math.inf
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.max(0).indices)

    if 0 < sampling.top_k < len(logits):
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -math.inf
    probabilities = (logits.double() / sampling.temperature).softmax(0)
    if sampling.top_p < 1:
        probabilities[probabilities < _least_in_nucleus(probabilities, sampling.top_p)] = 0
    cumulative = probabilities.cumsum(0)
    return int(torch.searchsorted(cumulative, cumulative[-1] * _draw(sampling.seed, position)))


def _draw(seed: int, position: int) -> float:
    """Uniform in (0, 1]. No generator's state, so batching and preemption cannot disturb it."""
    return (int.from_bytes(digest(seed, position)[:6]) + 1) / 2**48


def _penalize(
    logits: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int
) -> None:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and len(tokens) > prompt_length:
        answer = torch.tensor(tokens[prompt_length:], device=logits.device)
        seen, counts = answer.unique(return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _least_in_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    likeliest = probabilities.topk(min(_NUCLEUS_GUESS, len(probabilities))).values
    if likeliest.sum() < top_p:
        likeliest = probabilities.sort(descending=True).values
    return likeliest[torch.searchsorted(likeliest.cumsum(0)[:-1], top_p)]
