"""How flags' values are read: sizes, addresses and lists, as people type them."""

import ipaddress
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

MAX_IMAGES = 64


class Number(click.FloatRange):
    """click's own range lets NaN through, which would make a deadline that never comes."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail("it must be a number, and finite", param, ctx)
        return number


INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class OutputFile(click.Path):
    """Checked before the work, which may be long, and without making the file."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, readable=False, writable=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in ("", "-") or str(value).endswith("/"):
            self.fail("it must name a file, and not a folder or stdout", param, ctx)
        path = Path(str(super().convert(value, param, ctx)))
        try:
            try:
                path.stat()
            except FileNotFoundError:
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            remedy = "choose a folder that exists and allows it, or another name"
            self.fail(f"cannot write {path} ({error.strerror}); {remedy}", param, ctx)
        return path


class Bytes(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def __init__(self, allowed: range | None = None) -> None:
        self._allowed = allowed

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower())
        if not match:
            self.fail(f"{value!r} is not a size such as 1048576, 512MiB or 2GB", param, ctx)
        power = " kmgt".index(match[2] or " ")
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if self._allowed and size not in self._allowed:
            least, most = self._allowed[0], self._allowed[-1]
            self.fail(f"{value!r} is not from {least:,} to {most:,} bytes", param, ctx)
        return size


class Text(click.ParamType):  # type: ignore[type-arg]
    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            value.encode()
        except UnicodeError:
            self.fail("it is not valid text; set the terminal to UTF-8", param, ctx)
        return value


class Host(click.ParamType):  # type: ignore[type-arg]
    name = "host"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        host = value.removeprefix("[").removesuffix("]")
        if not host:
            self.fail("it is empty; give a name or an address, such as :: for all", param, ctx)
        try:
            if ":" in host:
                ipaddress.IPv6Address(host)
        except ValueError:
            self.fail(
                f"{value!r} is not a name or an address; the port has its own flag", param, ctx
            )
        return host


class Addresses(click.ParamType):  # type: ignore[type-arg]
    name = "host:port"

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        name, ipv6 = r"(?:dns:(?:///)?)?[^\s/,:\[\]]+", r"\[[\da-fA-F]*:[\da-fA-F:.]+(?:%\S+)?\]"
        match = re.fullmatch(rf"unix:.+|(?:{name}|{ipv6}):(\d+)", value)
        if not match or int(match[1] or 0) > 65535:
            examples = "127.0.0.1:50052, [::1]:50052, or dns:NAME:50052 for all of a name's hosts"
            self.fail(f"{value!r} is not an address such as {examples}", param, ctx)
        return value


class DeviceIds(click.ParamType):  # type: ignore[type-arg]
    name = "0,1,..."

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        if not re.fullmatch(r"\d+( *, *\d+)*", value.strip()):
            self.fail(f"{value!r} is not a list of device numbers such as 0 or 2,3", param, ctx)
        return tuple(map(int, value.split(",")))


class ImageLimit(click.ParamType):  # type: ignore[type-arg]
    """vLLM's limits by modality. Only the one for images is kept, as no other is served."""

    name = "image=N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip()
        try:
            if "=" in text:
                limits = dict(pair.replace(" ", "").split("=") for pair in text.split(","))
            else:
                limits = json.loads(text) if text.startswith("{") else {"image": text}
            count = limits.get("image", MAX_IMAGES)
            count = count.get("count", MAX_IMAGES) if isinstance(count, dict) else count
            if not (limits.keys() <= {"image", "video", "audio"} and str(count).isdecimal()):
                raise ValueError
        except ValueError:
            self.fail(f'{value!r} is not a limit such as image=4 or {{"image": 4}}', param, ctx)
        return int(count)


class Several(click.ParamType):  # type: ignore[type-arg]
    """Items that commas or spaces separate. The flag may be repeated as well."""

    def __init__(self, name: str, read: Callable[[str], object], example: str) -> None:
        self.name = name
        self._read = read
        self._example = example

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[object]:
        try:
            # An empty value is an error too: it must not switch a restriction off in silence.
            return [self._read(item) for item in re.split(r"[\s,]+", value.strip(", "))]
        except ValueError:
            self.fail(f"{value!r} is not a list such as {self._example}", param, ctx)


def joined(_context: object, _option: object, lists: Iterable[list[object]]) -> tuple[object, ...]:
    return tuple(item for items in lists for item in items)


def api_keys(_context: object, _option: object, keys: tuple[str, ...]) -> tuple[str, ...]:
    """An empty secret must not open the doors in silence. Messages never quote a key."""
    if not keys and "TILEWIRE_API_KEY" in os.environ:
        raise click.BadParameter("TILEWIRE_API_KEY is empty; give it a key, or unset it")
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise click.BadParameter("a key must be printable ASCII without spaces, and not empty")
    return keys


def host_name(text: str) -> str:
    name = text.encode("idna").decode().lower().rstrip(".")
    return name if re.fullmatch(r"[\w.-]+", name) else str(ipaddress.IPv6Address(text))
