"""Takes a JSON object apart field by field, with errors that name the field."""

from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf.message import Message as Proto

from tilewire.errors import Reason, RequestError, quoted

NUMBER = (int, float)
_TYPE_NAMES: dict[Any, str] = {
    NUMBER: "a number",
    int: "an integer",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
    (str, list): "a string or a list",
    (str, dict): "a string or an object",
}


class Fields:
    """Null counts as absent."""

    def __init__(self, value: Any, path: str) -> None:
        if not isinstance(value, dict):
            message = f"{path or 'the body'} is {quoted(value)}; it must be an object"
            raise RequestError(Reason.INVALID_REQUEST, message, path or None)
        self.path = f"{path}." if path else ""
        self._fields = {name: field for name, field in value.items() if field is not None}

    def invalid(self, name: str, problem: str) -> RequestError:
        return RequestError(
            Reason.INVALID_REQUEST, f"{self.path}{name} {problem}", self.path + name
        )

    def take(self, name: str, kind: Any, required: bool = False) -> Any:
        value = self._fields.pop(name, None)
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if value is None:
            if required:
                raise self.invalid(name, f"is missing; it must be {_TYPE_NAMES[kind]}")
        elif not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
            raise self.invalid(name, f"is {quoted(value)}; it must be {_TYPE_NAMES[kind]}")
        return value

    def nested(self, name: str) -> "Fields":
        return Fields(self.take(name, dict) or {}, self.path + name)

    def store(self, target: Proto, name: str, value: Any, source: str | None = None) -> None:
        """`source` is the JSON field, where the proto's has another name."""
        try:
            target.MergeFrom(type(target)(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise self.invalid(source or name, f"is {quoted(value)}, which {_why(error)}") from None

    def move(self, target: Proto, name: str, kind: Any, required: bool = False) -> None:
        self.store(target, name, self.take(name, kind, required))

    def refuse_the_rest(
        self,
        ignored: Collection[str] = (),
        neutral: Mapping[str, list[Any]] | None = None,
        right_names: Mapping[str, str] | None = None,
    ) -> None:
        """Ignoring a field would give another answer than the one asked for, in silence."""
        for name, value in self._fields.items():
            allowed = (neutral or {}).get(name, [])
            if name in ignored or value in [[], {}, *allowed]:
                continue
            condition = f" with the value {quoted(value)}" if allowed else ""
            right_name = (right_names or {}).get(name)
            remedy = f"send it as {right_name}" if right_name else "leave it out"
            raise RequestError(
                Reason.UNSUPPORTED,
                f"{quoted(self.path + name)} is not supported{condition}; {remedy}",
                (self.path + name)[:200],
            )


def _why(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "is not valid Unicode"
    return "has an item of the wrong type" if isinstance(error, TypeError) else "is out of range"
