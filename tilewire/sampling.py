"""A request's sampling parameters, checked before the request can join a batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from tilewire.errors import Reason, RequestError
from tilewire.v1.inference_pb2 import SamplingParams, StructuredOutputs

_MAX_LOGPROBS, _MAX_BIASES, _MAX_FORM_BYTES = 20, 1024, 1 << 20


@dataclass(frozen=True)
class Sampling:
    """The fields of `SamplingParams` that the decoder acts on, with the defaults filled in."""

    max_tokens: int
    seed: int = 0
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_token_ids: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    structured_outputs: StructuredOutputs | None = None

    @classmethod
    def from_proto(cls, params: SamplingParams, vocabulary: int, **defaults: Any) -> Self:
        """`defaults` stand where `params` is silent, except that stop ids add up."""
        names = {each.name for each in fields(cls)}
        given = {each.name: value for each, value in params.ListFields() if each.name in names}
        given["logit_bias"] = dict(params.logit_bias)
        stop_ids = frozenset([*params.stop_token_ids, *defaults.get("stop_token_ids", ())])
        given["stop_token_ids"] = stop_ids
        sampling = cls(**defaults | given)
        sampling._check(vocabulary)
        if sampling.structured_outputs is not None:
            _check_form(sampling.structured_outputs)
        return sampling

    def to_proto(self) -> SamplingParams:
        return SamplingParams(**vars(self))

    def _check(self, vocabulary: int) -> None:
        # Written so that NaN fails each test.
        for name, holds, rule in (
            ("max_tokens", self.max_tokens >= 1, "at least 1"),
            (
                "min_tokens",
                0 <= self.min_tokens <= self.max_tokens,
                f"from 0 to max_tokens ({self.max_tokens:,})",
            ),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= -1, "a count, or 0 or -1 for all tokens"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("logprobs", 0 <= (self.logprobs or 0) <= _MAX_LOGPROBS, f"from 0 to {_MAX_LOGPROBS}"),
        ):
            if not holds:
                raise RequestError(
                    Reason.INVALID_REQUEST,
                    f"{name} is {getattr(self, name)}; it must be {rule}",
                    name,
                )
        for name in "stop_token_ids", "logit_bias":
            for token in getattr(self, name):
                if not 0 <= token < vocabulary:
                    raise RequestError(
                        Reason.INVALID_REQUEST,
                        f"{name} has {token}, but the ids run from 0 to {vocabulary - 1:,}",
                        name,
                    )
        biases = self.logit_bias.values()
        if len(biases) > _MAX_BIASES or not all(-100 <= bias <= 100 for bias in biases):
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"logit_bias takes up to {_MAX_BIASES:,} tokens, each with a bias from -100 to 100",
                "logit_bias",
            )
        if self.min_tokens and len(self.stop_token_ids) == vocabulary:
            raise RequestError(
                Reason.INVALID_REQUEST,
                "stop_token_ids holds every token, so min_tokens cannot be met; drop one of them",
                "stop_token_ids",
            )


def _check_form(form: StructuredOutputs) -> None:
    if (size := form.ByteSize()) > _MAX_FORM_BYTES:
        problem = f"has {size:,} bytes, over the limit of {_MAX_FORM_BYTES:,}; simplify it"
    elif not (form.json_schema or form.json_object or form.regex or form.choice.options):
        problem = "is empty; give a JSON schema, json_object, a regex or some choices"
    else:
        return
    raise RequestError(
        Reason.INVALID_REQUEST, f"the structured output's form {problem}", "structured_outputs"
    )
