"""From one load's traces to its figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tilewire.bench.trace import Trace


@dataclass(frozen=True)
class Goal:
    """In milliseconds. None sets no limit."""

    first_token_ms: float | None = None
    per_token_ms: float | None = None

    def is_met(self, trace: Trace) -> bool:
        pairs = (trace.first_token, self.first_token_ms), (trace.per_token, self.per_token_ms)
        return all(took is None or most is None or 1e3 * took <= most for took, most in pairs)


@dataclass(frozen=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def in_milliseconds(cls, seconds: Sequence[float]) -> Self | None:
        if not seconds:
            return None
        values = 1e3 * np.array(seconds)
        return cls(float(values.mean()), *np.percentile(values, [50, 90, 99]).tolist())


@dataclass(frozen=True)
class Summary:
    """Failed requests take their share of the time, and add to no other figure."""

    load: str
    seconds: float
    answered: int
    errors: dict[str, int]
    prompt_tokens: int | None  # None if the server does not report them
    cached_tokens: int | None
    output_tokens: int
    sent_per_second: float | None  # what chance made of an open load's rate
    requests_per_second: float
    images_per_second: float
    tokens_per_second: float
    goodput_per_second: float
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    per_token_ms: Percentiles | None
    answer_ms: Percentiles | None

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @classmethod
    def of(cls, load: str, traces: Sequence[Trace], goal: Goal, is_open: bool = False) -> Self:
        """A load `is_open` if its requests do not wait for answers."""
        starts = [trace.start for trace in traces]
        seconds = max(trace.end for trace in traces) - min(starts)
        good = [trace for trace in traces if trace.error is None]
        tokens, spread = sum(trace.tokens for trace in good), Percentiles.in_milliseconds
        return cls(
            load=load,
            seconds=seconds,
            answered=len(good),
            errors=dict(Counter(trace.error for trace in traces if trace.error is not None)),
            prompt_tokens=_total([trace.prompt_tokens for trace in good]),
            cached_tokens=_total([trace.cached_tokens for trace in good]),
            output_tokens=tokens,
            sent_per_second=_rate(starts) if is_open else None,
            requests_per_second=len(good) / seconds,
            images_per_second=sum(bool(trace.image_size) for trace in good) / seconds,
            tokens_per_second=tokens / seconds,
            goodput_per_second=sum(map(goal.is_met, good)) / seconds,
            first_token_ms=spread([trace.first_token for trace in good]),
            inter_token_ms=spread([gap for trace in good for gap in trace.gaps]),
            per_token_ms=spread([t.per_token for t in good if t.per_token is not None]),
            answer_ms=spread([trace.end - trace.start for trace in good]),
        )


def _rate(times: Sequence[float]) -> float | None:
    span = max(times) - min(times)
    return (len(times) - 1) / span if span else None


def _total(counts: Sequence[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
