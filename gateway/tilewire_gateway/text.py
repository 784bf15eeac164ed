"""From a stream of tokens to a stream of text that a client can show as it comes."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Never splits a character. The pieces add up to what decoding all tokens at once gives."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # The last piece's tokens stay in the window, as a token's spacing depends on them.
        self._window: list[int] = []
        self._shown_tokens = 0
        self._shown_length = 0

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_UNFINISHED) or len(text) <= self._shown_length:
            return ""
        piece = text[self._shown_length :]
        del self._window[: self._shown_tokens]
        self._shown_tokens = len(self._window)
        self._shown_length = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._shown_length :]


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, piece: str) -> str:
        text = self._held + piece
        matches = [
            (at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0
        ]
        if matches:
            # The one that ends first, so that the answer does not depend on how text is split.
            _, at, self.found = min(matches)
            self._held = ""
            return text[:at]
        safe = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
