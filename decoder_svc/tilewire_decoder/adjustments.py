"""What a request's penalties, biases and min_tokens do to the logits of single tokens."""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Self

from tilewire.sampling import Sampling


class Adjustments:
    """A table that follows the answer token by token, so that a step need not walk the context."""

    def __init__(self, sampling: Sampling, context: Sequence[int], prompt_length: int) -> None:
        """`context` is the prompt and then the answer, which may grow."""
        self.tokens = array("q")  # each once
        self.penalties = array("f")  # a logit is divided by its own, or multiplied if negative
        self.shifts = array("f")  # added after that
        self.banned = array("q", sampling.stop_token_ids)  # until min_tokens
        self._sampling = sampling
        self._context = context
        self._prompt_length = self._followed = prompt_length
        self._places: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        for token, bias in sampling.logit_bias.items():
            self.shifts[self._place(token)] = bias
        if sampling.repetition_penalty != 1:
            for token in set(context[:prompt_length]):
                self.penalties[self._place(token)] = sampling.repetition_penalty

    @classmethod
    def if_any(cls, sampling: Sampling, context: Sequence[int], prompt_length: int) -> Self | None:
        if _penalizes(sampling) or sampling.logit_bias or sampling.min_tokens:
            return cls(sampling, context, prompt_length)
        return None

    def follow(self, end: int) -> None:
        """Makes it right for the token after `context[:end]`. `end` may only grow."""
        sampling = self._sampling
        for token in self._context[self._followed : end] if _penalizes(sampling) else ():
            place = self._place(token)
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self.penalties[place] = sampling.repetition_penalty
            self.shifts[place] = sampling.logit_bias.get(token, 0) - penalty
        self._followed = end
        if end - self._prompt_length >= sampling.min_tokens:
            del self.banned[:]

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.tokens)
            self.tokens.append(token)
            self.penalties.append(1)
            self.shifts.append(0)
        return self._places[token]


def _penalizes(sampling: Sampling) -> bool:
    return bool(
        sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    )
