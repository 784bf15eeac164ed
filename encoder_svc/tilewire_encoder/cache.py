"""Finished tiles by content, within a budget of bytes."""

from collections import OrderedDict

from tilewire.internal.v1.encoder_pb2 import PullResponse


class TileCache:
    """Drops the least recently used first."""

    def __init__(self, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._tiles: OrderedDict[bytes, tuple[PullResponse, int]] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._tiles

    def get(self, key: bytes) -> PullResponse | None:
        if key not in self._tiles:
            return None
        self._tiles.move_to_end(key)
        return self._tiles[key][0]

    def put(self, key: bytes, tile: PullResponse) -> None:
        if key in self._tiles:
            return
        size = len(tile.data)
        self._tiles[key] = tile, size
        self.used_bytes += size
        while self.used_bytes > self._capacity_bytes:
            _, (_, dropped) = self._tiles.popitem(last=False)
            self.used_bytes -= dropped
