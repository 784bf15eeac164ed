"""From a stream of tokens to a stream of text that a client can show as it comes."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_UNFINISHED_TOKENS = 3  # a character has at most four bytes
_HELD_TOKENS = 8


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
            # Each push decodes the whole window, so no answer may let it grow.
            if not self._decode([token, token]):  # twice, as a first space may be dropped
                self._window.pop()
            is_long = len(self._window) - self._shown_tokens > _HELD_TOKENS
            return self._all_but_the_unfinished(text) if is_long else ""
        piece = text[self._shown_length :]
        del self._window[: self._shown_tokens]
        self._shown_tokens = len(self._window)
        self._shown_length = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._shown_length :]

    def _all_but_the_unfinished(self, text: str) -> str:
        """For bytes that are no UTF-8, or tokens that each end inside a character."""
        del self._window[:-_UNFINISHED_TOKENS]
        tail = self._decode(self._window)
        held = min(len(each) - len(each.rstrip(_UNFINISHED)) for each in (text, tail))
        piece = text[self._shown_length : len(text) - held]
        self._shown_tokens, self._shown_length = 0, len(tail) - held
        return piece


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, piece: str, may_stop: bool = True) -> str:
        """A stop string counts in the piece where it ends."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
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
