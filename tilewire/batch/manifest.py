"""Reads a CSV or JSONL manifest, one row at a time."""

import ast
import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from tilewire.batch.inputs import Input, Notes, short_digest
from tilewire.errors import StartupError, quoted

_IMAGE = re.compile(r"images?(_?\d+)?")
# These stand in only where the usual name is absent.
_OTHER_IMAGE = re.compile(r"(image|file)_?(path|url|name|file)s?|(path|url|file)s?")
_OTHER_PROMPT = "question"
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20
_MAX_CELL, _MAX_ID = 128 << 20, 1024  # a cell may hold a data URL

Fields = list[tuple[str, Any]]
Rows = Iterator[tuple[int, Fields | str]]  # a line number, and the row or what is wrong with it


def read_manifest(path: Path, prompt: str, notes: Notes) -> Iterator[Input]:
    """`prompt` is for rows that have none."""
    readers = {".csv": _csv, ".tsv": _csv, ".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _jsonl}
    if not (rows := readers.get(path.suffix.lower())):
        raise StartupError(
            f"{path} is neither a folder nor a manifest; name a manifest .csv, .tsv or .jsonl"
        )
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line, fields in rows(file, notes):
                if isinstance(fields, str):
                    yield _bad_row("", line, fields)
                else:
                    yield _input(line, fields, prompt, notes)
    except UnicodeError as error:
        raise StartupError(
            f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)"
        ) from error
    except (OSError, StartupError) as error:
        raise StartupError(f"{path}: {error}") from error


def _jsonl(file: TextIO, _notes: Notes) -> Rows:
    first = True
    for line, text in enumerate(file, 1):
        # Files that were joined have a byte-order mark at each seam.
        if not (text := text.lstrip("\ufeff").strip()):
            continue
        if first and (text == "{" or text.startswith("[")):
            raise StartupError(
                "it is a JSON array or indented JSON; write one whole object on each line"
            )
        first = False
        try:
            # Numbers stay as they were written, and a key that comes twice is seen.
            row = json.loads(
                text,
                object_pairs_hook=tuple,
                parse_int=str,
                parse_float=str,
                parse_constant=lambda word: None if word == "NaN" else word,  # an empty cell
            )
        except (ValueError, RecursionError) as error:
            yield line, f"it is not JSON ({getattr(error, 'msg', error)}); correct it"
        else:
            yield line, [*row] if isinstance(row, tuple) else "it is no JSON object; make it one"


def _csv(file: TextIO, notes: Notes) -> Rows:
    csv.field_size_limit(_MAX_CELL)
    top = [*islice(file, _LINES_BEFORE_HEADER)]
    start, delimiter, header = _header(top, notes)
    lines = chain(top[start:], file)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = start + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = "close it, and double each quote inside a cell"
            if start + rows.line_num > line:
                raise StartupError(
                    f"a quote on line {line:,} runs on into other rows ({error}); {remedy}"
                ) from error
            yield line, f"a quote is out of place ({error}); {remedy}"
            continue
        if not any(map(str.strip, cells)):
            continue
        if [*map(_name, cells)] == header:
            notes.add("repeated headers skipped", f"line {line:,}")
        elif any(map(str.strip, cells[len(header) :])):
            yield (
                line,
                (
                    f"it has {len(cells)} cells but the header has {len(header)}; "
                    f"put quotes around a cell that holds {delimiter!r}"
                ),
            )
        else:
            yield line, [*zip(header, cells + [""] * len(header), strict=False)]


def _header(top: list[str], notes: Notes) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its names."""
    filled = {line: text for line, text in enumerate(top, 1) if text.strip(_DELIMITERS + " \r\n")}
    for (line, text), below in zip(filled.items(), [*filled.values(), ""][1:], strict=True):
        delimiter, header = _as_header(text)
        if _known(header) and not _is_title(header, below):
            try:
                _columns(header)
            except ValueError as error:
                raise StartupError(f"the header on line {line}: {error}") from error
            return line, delimiter, header
        notes.add("lines above the header skipped", quoted(text.strip()))
    raise StartupError("it has no header; begin it with a row of column names: id,image,prompt")


def _as_header(text: str) -> tuple[str, list[str]]:
    """The delimiter that makes the most known columns of a line, and their names."""
    splits = {
        delimiter: [
            *map(_name, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))
        ]
        for delimiter in _DELIMITERS
    }
    return max(splits.items(), key=lambda split: len(_known(split[1])))


def _is_title(names: list[str], below: str) -> bool:
    """A sheet may be headed "Images", which is also a column's name."""
    return len([*filter(None, names)]) == 1 and len(_known(_as_header(below)[1])) > 1


def _name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.lstrip("\ufeff").strip().lower())


def _known(names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if name in ("id", "prompt", _OTHER_PROMPT)
        or _IMAGE.fullmatch(name)
        or _OTHER_IMAGE.fullmatch(name)
    ]


def _columns(names: list[str]) -> tuple[list[str], str]:
    """The names that hold the images, and the one that holds the prompt."""
    known = _known(names)
    if twice := [name for name in known if known.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} comes twice; rename one (images may be image1, image2)")
    prompt = "prompt" if "prompt" in names else _OTHER_PROMPT
    if images := [*filter(_IMAGE.fullmatch, names)]:
        return images, prompt
    if {"custom_id", "method", "body"} <= {*names}:
        raise ValueError("it is a request of OpenAI's batch format; write id, image and prompt")
    images = [*filter(_OTHER_IMAGE.fullmatch, names)]
    if len(images) > 1:
        raise ValueError(f"{' and '.join(images)} could each be the image; rename one to 'image'")
    if not images and (prompt not in names or {*names} - {"id", prompt, ""}):
        raise ValueError(f"none of {quoted(names)} names an image; call that column 'image'")
    return images, prompt


def _input(line: int, fields: Fields, default_prompt: str, notes: Notes) -> Input:
    names = [_name(name) for name, _ in fields]
    row = dict(zip(names, (value for _, value in fields), strict=True))
    own_id = ""
    try:
        own_id = _text(row.get("id"), "id").strip()
        image_names, prompt_name = _columns(names)
        images = tuple(image for name in image_names for image in _images(row[name]))
        prompt = _text(row.get(prompt_name), "prompt").replace("\r\n", "\n")
        if not images and not prompt.strip():
            raise ValueError("it has neither an image nor a prompt; give it one")
    except ValueError as error:
        return _bad_row(own_id, line, str(error))

    where = f"line {line:,}"
    for name in row:
        if row[name] and name not in ("id", prompt_name, *image_names):
            notes.add(f"values of {quoted(name)} not used", where)
    if not images:
        notes.add("rows without an image, asked as text alone", where)
    if not prompt.strip():
        prompt = default_prompt
        notes.add(f"rows without a prompt, asked {quoted(prompt)}", where)
    default_id = "|".join(images)
    if not 0 < len(default_id) <= _MAX_ID:
        default_id = short_digest(default_id or prompt)
    return Input(own_id or default_id, prompt, images, named=bool(own_id))


def _text(value: object, what: str) -> str:
    if value is not None and not isinstance(value, str):
        shown = "an object" if isinstance(value, tuple) else quoted(value)
        raise ValueError(f"its {what} is {shown}; make it a string")
    return value or ""


def _images(value: object) -> list[str]:
    if isinstance(value, str) and re.match(r"""\s*\[\s*(["\]]|'.*]\s*$)""", value):
        value = _list_in(value.strip())
    images = (
        _text(one, "image").strip() for one in (value if isinstance(value, list) else [value])
    )
    return [image for image in images if image]


def _list_in(cell: str) -> object:
    """As JSON, or as Python prints a list, which is what pandas saves."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # Python would join the names in NumPy's ['a' 'b'], so only its own spelling counts.
        if repr(names := ast.literal_eval(cell)) == cell:
            return names
    raise ValueError(f"{quoted(cell)} is not a JSON list; correct it")


def _bad_row(own_id: str, line: int, problem: str) -> Input:
    return Input(own_id or f"line {line}", problem=("INVALID_ROW", f"line {line:,}: {problem}"))
