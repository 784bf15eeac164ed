"""Finished tiles by content, packed for the wire, within a budget of bytes."""

from collections import OrderedDict


class TileCache:
    """Drops the least recently used first."""

    def __init__(self, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._tiles: OrderedDict[bytes, bytes] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._tiles

    def get(self, key: bytes) -> bytes | None:
        if key not in self._tiles:
            return None
        self._tiles.move_to_end(key)
        return self._tiles[key]

    def put(self, key: bytes, tile: bytes) -> None:
        if key in self._tiles:
            return
        self._tiles[key] = tile
        self.used_bytes += len(tile)
        while self.used_bytes > self._capacity_bytes:
            self.used_bytes -= len(self._tiles.popitem(last=False)[1])
