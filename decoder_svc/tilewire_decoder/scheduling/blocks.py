"""Who holds which KV blocks, and which blocks hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block that nobody holds keeps its contents, for the prefix cache, until it is needed."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self.capacity = blocks
        self.block_size = block_size
        self._holders = [0] * blocks
        # A stack, so that memory already touched is reused first.
        self._blank = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def cached_prefix(self, keys: Iterable[bytes]) -> list[int]:
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def shortfall(self, prefix: Sequence[int], total: int) -> int:
        """How many more blocks must come free before `prefix` can be extended to `total`."""
        in_use = sum(1 for block in prefix if self._holders[block])
        return max(0, total - in_use - self.available)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] += 1

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full, computed block to later requests."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a block is useless once the one before it is evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)
