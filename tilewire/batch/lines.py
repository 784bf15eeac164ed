"""The lines of an output file. Users keep these, so fields may be added but never changed."""

import json
from dataclasses import asdict, dataclass

from tilewire.batch.inputs import Input
from tilewire.client import Answer, Error

_START = b'{"id": "'
# JSON allows these bare, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@dataclass(frozen=True)
class Line:
    """What resuming needs of a line."""

    id: str
    reason: str | None  # None for an answer
    digest: str
    file_bytes: int | None


def write_line(one: Input, file_bytes: int | None, result: Answer | Error) -> bytes:
    outcome: dict[str, object]
    if isinstance(result, Error):
        outcome = {"error": {"reason": result.reason, "message": result.message}}
    else:
        outcome = {
            "text": result.text,
            "finish_reason": result.choices[0].finish_reason,
            "usage": asdict(result.usage),
        }
    line = {"id": one.id, **outcome, "input": {"digest": one.digest, "bytes": file_bytes}}
    text = json.dumps(line, ensure_ascii=False).translate(_LINE_BREAKS)
    return f"{text}\n".encode(errors="backslashreplace")


def read_line(data: bytes) -> Line | None:
    """None if it is not a whole line of ours."""
    try:
        line = json.loads(data)
        line["id"].encode()
        # pandas saves a failure back with a null text.
        reason = str(line["error"]["reason"]) if line.get("text") is None else None
        return Line(line["id"], reason, line["input"]["digest"], line["input"]["bytes"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def is_torn(data: bytes) -> bool:
    """Whether a write of ours could have been cut off here. A power cut may leave zeros."""
    if data.endswith(b"\n") or not _START.startswith(data.rstrip(b"\0")[: len(_START)]):
        return False
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return True
    return False
