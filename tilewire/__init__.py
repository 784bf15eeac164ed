"""Tilewire: a serving engine for vision-language models. The names here are its Python client."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Answer",
    "AsyncClient",
    "Choice",
    "Client",
    "Error",
    "Image",
    "Logprob",
    "Message",
    "ModelInfo",
    "Options",
    "Piece",
    "Request",
    "TokenLogprobs",
    "Usage",
    "local",
]

if TYPE_CHECKING:
    from tilewire.client import (
        Answer,
        AsyncClient,
        Choice,
        Client,
        Error,
        Image,
        Logprob,
        Message,
        ModelInfo,
        Options,
        Piece,
        Request,
        TokenLogprobs,
        Usage,
        local,
    )
else:
    # On first use, since every tier imports this package and none needs the client.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tilewire' has no attribute {name!r}")
        return getattr(import_module("tilewire.client"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
