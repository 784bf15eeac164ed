"""Mends or refuses the forms in which llguidance would let an answer through that does not fit."""

import math
import re
from collections.abc import Iterator
from typing import Any

from tilewire.errors import quoted

_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")
_VALUES = {"const", "enum", "default", "examples"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_OPEN_BOUNDS = ("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)
_NEXT_TO_ZERO = 1e-20  # a grammar spells out every digit of a bound


class UnsoundError(Exception):
    pass


def regex_literal(regex: str) -> str:
    """llguidance's own drops a last backslash, and escapes the line breaks that (?x) skips."""

    def escaped(found: re.Match[str]) -> str:
        if found[0] == "\\" or (found[0] == "\\\n" and is_verbose):  # it may end a comment
            raise UnsoundError("a line of the regex ends in a lone backslash")
        return {"/": r"\/", "\\\n": r"\n"}.get(found[0], found[0])

    is_verbose = _VERBOSE_FLAG.search(regex)
    return "/" + re.sub(r"(?s)\\.?|/", escaped, regex) + "/"


def mend_schema(schema: Any) -> None:
    for node in _subschemas(schema):
        _check_patterns(node)
        _check_numbers([node.get("const"), node.get("enum")])
        _move_open_bounds(node)


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for each in node:
            yield from _subschemas(each)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from _subschemas([*value.values()])
            elif key not in _VALUES:
                yield from _subschemas(value)


def _check_patterns(node: dict[str, Any]) -> None:
    """In a schema, the escaping of line breaks and tabs cannot be avoided."""
    by_name = node.get("patternProperties")
    for regex in node.get("pattern"), *(by_name if isinstance(by_name, dict) else ()):
        if isinstance(regex, str) and _VERBOSE_FLAG.search(regex) and set(regex) & set("\n\r\t"):
            raise UnsoundError(f"the (?x) pattern {quoted(regex)} must be one line, without tabs")


def _check_numbers(value: Any) -> None:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_numbers(each)
    elif isinstance(value, int | float) and abs(value) > 2**53:
        raise UnsoundError(f"{value} is beyond 2^53 and may be rounded, so it must be a string")


def _move_open_bounds(node: dict[str, Any]) -> None:
    """With the other bound less than 1 away, llguidance would allow a whole bound itself."""
    for open_key, closed_key, inwards in _OPEN_BOUNDS:
        key = closed_key if node.get(open_key) is True else open_key  # as in draft 4
        bound: Any = node.get(key)
        if type(bound) in (int, float) and bound % 1 == 0:
            node[key] = bound + inwards * max(math.ulp(bound), _NEXT_TO_ZERO)
