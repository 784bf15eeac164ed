"""Mends or refuses the forms in which llguidance would let an answer through that does not fit."""

import math
import re
from collections.abc import Iterator
from typing import Any

from tilewire.errors import quoted

_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")
_VALUES = {"const", "enum", "default", "example", "examples"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "schemas"}
_WRAPPER = {"name", "description", "strict", "schema", "x-guidance"}
_BOUNDS = ("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)
_EXACT = 2**53  # llguidance reads every number as a 64-bit float
_STEPS = 4  # its parser and its printing may each be a step off
_NEXT_TO_ZERO = 1e-20  # a grammar spells out every digit of a bound

# Its formats allow the year 0, a leap day in any year and a leap second, which parsers refuse.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([^0]...|0[^0]..|00[^0].|000[^0])"
_DAY = f"({_YEAR}-((0[^2]|1.)-..|02-([01].|2[^9]))|(..{_FOURS}|{_FOURS}00)-02-29)"
_TIME = "..:..:[^6]"
_REAL_MOMENTS = {"date": f"^{_DAY}", "time": f"^{_TIME}", "date-time": f"^{_DAY}.{_TIME}"}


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
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER:
        raise UnsoundError("it is OpenAI's wrapper, which allows any JSON; give only its `schema`")
    for node in _subschemas(schema):
        _check_patterns(node)
        _check_numbers([node.get("const"), node.get("enum")])
        _move_bounds_inwards(node)
        _keep_to_the_calendar(node)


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
    elif isinstance(value, int | float) and abs(value) > _EXACT:
        raise UnsoundError(f"{value} is beyond 2^53 and may be rounded, so it must be a string")


def _move_bounds_inwards(node: dict[str, Any]) -> None:
    """A large bound may round outwards. A whole open one is allowed if the other is within 1."""
    for open_key, closed_key, inwards in _BOUNDS:
        for key in open_key, closed_key:
            bound: Any = node.get(key)
            is_open = key == open_key or node.get(open_key) is True  # as in draft 4
            if type(bound) in (int, float) and (abs(bound) > _EXACT or (is_open and not bound % 1)):
                node[key] = bound + inwards * max(_STEPS * math.ulp(bound), _NEXT_TO_ZERO)


def _keep_to_the_calendar(node: dict[str, Any]) -> None:
    pattern, others = _REAL_MOMENTS.get(str(node.get("format"))), node.get("allOf", [])
    if pattern and isinstance(others, list):
        node["allOf"] = [*others, {"pattern": pattern}]
