"""A model in numbers and names: all that a tier needs to know before it reads any weight."""

from dataclasses import dataclass

from tilewire.tiles import Tiling, digest


@dataclass(frozen=True)
class Tower:
    """A vision transformer, and the projection of its merged patches to the language's width."""

    family: str  # picks the module in the encoder
    prefixes: tuple[str, ...]  # of its tensors' names
    layers: int
    width: int
    heads: int
    mlp_width: int
    patch_size: int
    merge: int  # merge x merge patches become one row
    norm_epsilon: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class Language:
    """A transformer decoder with rotary positions, grouped queries and a gated MLP."""

    body: str  # prefix of its tensors' names
    head: str | None  # the output matrix's name, unless it is tied to the embeddings
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocabulary: int
    max_positions: int
    norm_epsilon: float
    rope_theta: float

    @property
    def prefixes(self) -> tuple[str, ...]:
        return (self.body, self.head) if self.head else (self.body,)


@dataclass(frozen=True)
class Description:
    tiling: Tiling
    tower: Tower
    language: Language
    image_mark: str  # what the chat template writes for an image

    @property
    def fingerprint(self) -> str:
        return digest(repr(self)).hex()[:16]
