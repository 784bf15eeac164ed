"""What is noted about one request, and what a door must do to be measured."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

from tilewire.bench.workload import Question
from tilewire.tiles import Size


class BenchError(Exception):
    """A request failed, or the benchmark cannot go on."""


@dataclass
class Trace:
    """Times are seconds on `time.perf_counter`."""

    start: float
    image_size: Size | None
    pieces: list[float] = field(default_factory=list)  # when each piece of text came
    end: float = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None
    repeats_image: bool = False

    def note_piece(self) -> None:
        self.pieces.append(time.perf_counter())

    @property
    def tokens(self) -> int:
        """As the server counted them. If it did not, one for each piece."""
        return len(self.pieces) if self.output_tokens is None else self.output_tokens

    @property
    def first_token(self) -> float:
        return (self.pieces[0] if self.pieces else self.end) - self.start

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.pieces)]

    @property
    def per_token(self) -> float | None:
        """The mean after the first, which holds however a server groups tokens into pieces."""
        if self.tokens < 2 or not self.pieces:
            return None
        return (self.end - self.pieces[0]) / (self.tokens - 1)


@dataclass(frozen=True)
class Target:
    server: str  # a URL for HTTP, or HOST:PORT for gRPC
    model: str | None = None
    api_key: str | None = None
    ignore_eos: bool = True
    max_dynamic_patch: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 1800

    @property
    def is_http(self) -> bool:
        return self.server.lower().startswith(("http://", "https://"))

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}


def without_login(url: str) -> str:
    """For messages and files, which get passed around."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


Send = Callable[[Trace], Awaitable[None]]  # fills the trace in, or raises BenchError


class Door(Protocol):
    model: str

    def prepare(self, question: Question) -> Send:
        """Builds the request now, so that building it is not timed."""
