"""API keys: where they come from, and whose a request is."""

import re
from collections.abc import Sequence
from pathlib import Path

from tilewire.errors import Reason, RequestError, StartupError
from tilewire.hashing import digest


class Keys:
    """It keeps only hashes, so comparing them tells nothing about a key."""

    def __init__(self, given: Sequence[str], file: Path | None) -> None:
        self._tenants = {digest("key", key) for key in [*given, *(_read(file) if file else ())]}

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def tenant_of(self, authorization: str) -> bytes:
        """What keeps this key's cache entries apart from the others'."""
        if not self._tenants:
            return b""
        scheme, _, key = authorization.strip().partition(" ")
        tenant = digest("key", key.strip().encode(errors="replace"))
        if scheme.lower() != "bearer" or tenant not in self._tenants:
            raise RequestError(
                Reason.UNAUTHENTICATED,
                f"the API key is {'not valid' if authorization else 'missing'}; "
                "send one of the server's as `Authorization: Bearer KEY`",
            )
        return tenant


def _read(file: Path) -> list[str]:
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise StartupError(f"cannot read {file} ({error.strerror})") from None
    except UnicodeError:  # whose message would quote the file
        raise StartupError(f"{file} is not UTF-8; save it so") from None
    keys = {n: line for n, line in enumerate(lines, 1) if line and not line.startswith("#")}
    for number, key in keys.items():
        if not re.fullmatch(r"[!-~]+", key):
            raise StartupError(
                f"line {number} of {file} is not a key; it must be printable ASCII without spaces"
            )
    if not keys:
        raise StartupError(f"{file} has no key; write one on each line")
    return list(keys.values())
