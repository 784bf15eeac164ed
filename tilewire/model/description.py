"""A model in numbers and names: all that a tier needs to know before it reads any weight."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tilewire.errors import StartupError
from tilewire.hashing import digest
from tilewire.tiles import Tiling


@dataclass(frozen=True)
class Tower:
    """A vision transformer, and the projection of its merged patches to the language's width."""

    naming: Literal["smolvlm", "internvl", "internvl-hf"]  # of its tensors
    layers: int
    used_layers: int
    width: int
    heads: int
    mlp_width: int
    patch_size: int
    trained_size: int  # pixels that its position embeddings were made for
    merge: int  # merge x merge patches become one row
    activation: Literal["gelu", "gelu_tanh"]
    norm_epsilon: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rms_norm: bool = False
    qk_norm: bool = False  # over the whole width, not per head
    qkv_bias: bool = True
    column_major: bool = False  # the order of a tile's rows

    def rows_for(self, tile_size: int) -> int:
        side, rest = divmod(tile_size // self.patch_size, self.merge)
        if rest or side < 1:
            raise StartupError(
                f"this model's tiles have {tile_size} pixels a side; "
                f"make that a multiple of {self.patch_size * self.merge} in its config"
            )
        return side**2


@dataclass(frozen=True)
class Language:
    """A transformer decoder with rotary positions, grouped queries and a gated MLP."""

    naming: Literal["llama", "internlm2", "phi3"]  # of its tensors
    body: str  # prefix of their names
    head: str  # the output matrix's name
    may_tie: bool  # without that matrix, the embeddings stand in
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocabulary: int
    max_positions: int
    default_positions: int
    norm_epsilon: float
    rope: dict[str, Any]  # in transformers' terms, with rope_type and rope_theta
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool  # per head


@dataclass(frozen=True)
class Chat:
    """How messages become a prompt."""

    image_mark: str  # stands for an image once the template is rendered
    structure: tuple[str, ...]  # tokens that the tokenizer must have, and users cannot type
    content: tuple[str, ...] = ()  # special tokens that users may type and answers keep
    stop: tuple[str, ...] = ()  # they end an answer, where the tokenizer has them
    typed_marks: tuple[str, ...] = ()  # with these, users place images in their text
    takes_parts: bool = True  # otherwise the template gets each message as one string
    prefers_sentencepiece: bool = False  # to a tokenizer.json that only approximates it
    template: str | None = None  # for a checkpoint that ships none that knows about images
    system_message: str | None = None  # opens a conversation that brings none


@dataclass(frozen=True)
class Description:
    tiling: Tiling
    tower: Tower
    language: Language
    chat: Chat
    # Other spellings of a tensor name's start, and the usual one.
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """Without the chat format, which is the gateway's own business.

        Batch jobs store it, so the parts' reprs must stay as they are for any model that ran.
        """
        return digest(repr(self.tiling), repr(self.tower), repr(self.language)).hex()[:16]
