"""What calls return, and how it is read from the wire."""

from dataclasses import dataclass

from tilewire.v1 import inference_pb2 as api

_FINISH_REASONS = {
    api.FINISH_REASON_UNSPECIFIED: None,
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Logprob:
    token_id: int
    token: bytes  # UTF-8 that may begin or end inside a character
    logprob: float


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenLogprobs:
    """One position of an answer: its token, and the likeliest ones."""

    chosen: Logprob
    top: list[Logprob]


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One of a request's `n` answers, or in a stream what is new in it."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: str | None  # "stop" or "length"; None while a stream goes on
    stop_reason: str | int | None  # the stop string or token


@dataclass(frozen=True, kw_only=True)
class Answer:
    id: str
    choices: list[Choice]
    usage: Usage
    prompt_token_ids: list[int]

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text


@dataclass(frozen=True, kw_only=True)
class Piece:
    """The next part of a streamed answer."""

    id: str
    choice: Choice
    usage: Usage | None  # in the last piece
    prompt_token_ids: list[int]  # in the first

    @property
    def text(self) -> str:
        return self.choice.text


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model: str
    fingerprint: str
    max_model_len: int
    tile_size: int
    tokens_per_tile: int
    max_dynamic_patch: int


def read_answer(response: api.GenerateResponse) -> Answer:
    return Answer(
        id=response.id,
        choices=[*map(_choice, response.choices)],
        usage=_usage(response.usage),
        prompt_token_ids=[*response.prompt_token_ids],
    )


def read_piece(response: api.GenerateStreamResponse) -> Piece:
    return Piece(
        id=response.id,
        choice=_choice(response.choice),
        usage=_usage(response.usage) if response.HasField("usage") else None,
        prompt_token_ids=[*response.prompt_token_ids],
    )


def read_model_info(response: api.GetModelInfoResponse) -> ModelInfo:
    return ModelInfo(**{name: getattr(response, name) for name in ModelInfo.__annotations__})


def _choice(choice: api.Choice) -> Choice:
    stop = choice.WhichOneof("stop_reason")
    return Choice(
        index=choice.index,
        text=choice.text,
        token_ids=[*choice.token_ids],
        logprobs=[
            TokenLogprobs(chosen=_logprob(position.chosen), top=[*map(_logprob, position.top)])
            for position in choice.logprobs
        ],
        finish_reason=_FINISH_REASONS.get(choice.finish_reason, "unknown"),
        stop_reason=getattr(choice, stop) if stop else None,
    )


def _logprob(entry: api.Logprob) -> Logprob:
    return Logprob(token_id=entry.token_id, token=entry.token, logprob=entry.logprob)


def _usage(usage: api.Usage) -> Usage:
    return Usage(**{name: getattr(usage, name) for name in Usage.__annotations__})
