"""One answer in the making, as the scheduler sees it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from tilewire.hashing import digest
from tilewire.sampling import Sampling
from tilewire_decoder.adjustments import Adjustments

PENDING = -1  # stands for a token from when its step is scheduled until that step is committed


@dataclass(frozen=True)
class Tile:
    """The placeholders that one tile's embeddings replace."""

    offset: int
    rows: int
    image: int
    index: int  # within the image
    key: bytes

    @property
    def end(self) -> int:
        return self.offset + self.rows


class Request:
    # A step reads every running request from cold memory, so what it needs lies together.
    __slots__ = (
        "_block_keys", "_keyed", "adjustments", "arrived", "blocks",
        "cached_tokens", "computed", "consumed", "final_length", "grammar", "has_begun", "has_left",
        "has_yielded", "probation", "prompt_length", "reserved", "sampling", "stop_token_ids",
        "tiles", "tokens", "turn", "vocabulary",
    )  # fmt: skip

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        tiles: Sequence[Tile] = (),
        salt: bytes = b"",
        generated: Sequence[int] = (),
        vocabulary: int | None = None,
        probation: int = 0,
    ) -> None:
        self.tokens = [*prompt, *generated]
        self.prompt_length = len(prompt)
        self.final_length = len(prompt) + sampling.max_tokens
        self.sampling = sampling
        self.stop_token_ids = sampling.stop_token_ids
        self.vocabulary = vocabulary  # ids from here on only pad the model's table
        self.tiles = tiles  # in prompt order
        self.grammar: Any = None
        self.adjustments = Adjustments.if_any(sampling, self.tokens, len(prompt))
        self.probation = probation  # tokens still to be computed in steps of its own

        self.has_left = False
        self.has_begun = False
        self.turn = 0, 0  # its place in every order; the second number breaks ties
        self.has_yielded = False  # to a later request; only once, so that it cannot starve
        self.cached_tokens: int | None = None

        self.blocks = array("q")  # empty unless it is running; each step copies it into a table
        self.computed = 0  # tokens scheduled so far; while queued, those in the prefix cache

        # tiles[consumed:reserved] have room in the embedding buffer; some of them have arrived.
        self.consumed = 0
        self.reserved = 0
        self.arrived: dict[int, Any] = {}

        self._block_keys = [digest(salt)]  # and then one for each block
        self._keyed = 0  # the tiles that those keys cover

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def awaited_tiles(self) -> int:
        """Those that were asked for and have yet to arrive."""
        return self.reserved - self.consumed - len(self.arrived)

    @property
    def runnable(self) -> int:
        """How many tokens could be computed now. 0 means that it only waits for a tile."""
        index = self.consumed
        if index == len(self.tiles):
            return len(self.tokens) - self.computed
        while index in self.arrived:
            index += 1
        end = self.tiles[index].offset if index < len(self.tiles) else len(self.tokens)
        return max(0, end - self.computed)

    @property
    def can_start(self) -> bool:
        """Until its first tile is here it takes no blocks, which others could be using."""
        return self.consumed == len(self.tiles) or self.consumed in self.arrived

    def block_keys(self, first: int, end: int, block_size: int) -> list[bytes]:
        """Each key covers every token and every tile's content up to the end of its block."""
        keys, tiles = self._block_keys, self.tiles
        for stop in range(len(keys) * block_size, end * block_size + 1, block_size):
            # Every part has a fixed length, so they can be joined and hashed in one call.
            parts = keys[-1] + array("I", self.tokens[stop - block_size : stop]).tobytes()
            while self._keyed < len(tiles) and (tile := tiles[self._keyed]).offset < stop:
                parts += digest(tile.key, tile.offset, tile.rows)
                self._keyed += 1
            keys.append(sha256(parts).digest())
        return keys[first + 1 : end + 1]
