"""A program that compiles the grammar on stdin, and prints what is wrong with it, if anything.

llguidance recurses without a bound: a long chain of $ref overflows its stack and ends the process.
A compile cannot be interrupted either. So each new grammar is tried here, where that costs nothing.
"""

import errno
import re
import reprlib
import resource
import sys
import threading
from collections.abc import Sequence

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

_STACK_BYTES = 2 << 20  # a quarter of what the decoder's threads have
_MEMORY_BYTES = 2 << 30
_MARKED_REGEX = re.compile(r"^ {4}(.*)\n {4}( *)\^[ ^]*\nerror: ([ -~]{1,120})", re.MULTILINE)
_BELOW_REGEX_LINES = re.compile(r"^~{79}\n(?:on line .*\n)?error: ([ -~]{1,120})", re.MULTILINE)


class _Spellings:
    """What llguidance asks of a tokenizer."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = [*tokens, b"\xff<end>"]  # a leading 0xff marks a special token
        self.eos_token_id, self.bos_token_id = len(tokens), None

    def __call__(self, _text: bytes) -> list[int]:
        return []  # only forcing encodes text


def tokenizer_of(tokens: Sequence[bytes]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Spellings(tokens)))


def started_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()  # the first mask does much of the work
    return matcher


def problem_in(error: str) -> str:
    """In one short line. llguidance quotes the whole form first, and appends its parser's state."""
    if error.startswith("NoExtension"):
        return "no text fits it"
    if marked := _MARKED_REGEX.search(error):
        regex, indent, cause = marked.groups()
        rest = regex[len(indent) :][:40]
        return f"{cause}, at {rest!r} in a regex" if rest else f"{cause}, at the end of a regex"
    if below := _BELOW_REGEX_LINES.search(error):
        return f"{below[1]}, in a regex of several lines"
    if "lookarounds not supported yet; " in error:
        return r"a regex has \b, an inner ^ or $, or another look-around, which is not supported"
    if "'coerce_one_of'" in error:
        return "a value may fit two options of a oneOf, which needs anyOf instead"
    shortener = reprlib.Repr()  # it cuts the middle, and the cause may stand at either end
    shortener.maxstring = 300
    return shortener.repr(" ".join(error.partition("<state>")[0].split()))


def _try(grammar: str) -> None:
    matcher = started_matcher(tokenizer_of([bytes([byte]) for byte in range(256)]), grammar)
    if matcher.is_error():
        sys.stdout.buffer.write(problem_in(matcher.get_error()).encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    try:
        threading.Thread(target=_try, args=[sys.stdin.read()]).start()
    except RuntimeError:
        sys.exit(errno.EAGAIN)
