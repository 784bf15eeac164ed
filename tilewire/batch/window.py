"""How many requests to keep at the server: enough to fill it, too few to time out in its queue."""

_FIRST_SIZE = 8
_SLOW_SECONDS = 120
_MAX_BYTES = 256 << 20


class Window:
    def __init__(self, most: int) -> None:
        self._most = most
        self._size = float(min(_FIRST_SIZE, most))
        self._halved_at: float | None = None

    def has_room(self, requests: int, file_bytes: int) -> bool:
        return requests < int(self._size) and file_bytes < _MAX_BYTES

    def answered(self, seconds: float) -> None:
        if seconds > _SLOW_SECONDS:
            self._size = max(self._size - 1, min(self._size, _FIRST_SIZE))
        else:
            # It doubles with each round of answers until the server first refuses, then creeps.
            step = 1 if self._halved_at is None else 1 / self._size
            self._size = min(self._size + step, self._most)

    def refused(self, sent_at: float, now: float) -> None:
        """Requests that were sent before the last halving say nothing about the new size."""
        if self._halved_at is None or sent_at > self._halved_at:
            self._size, self._halved_at = max(self._size / 2, 1), now
