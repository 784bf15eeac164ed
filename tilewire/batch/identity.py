"""What a job's answers depend on. It is kept beside the output, and a resumed run must match it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewire.errors import StartupError, quoted

FORMAT = 1

Identity = Mapping[str, Any]


def write_identity(identity: Identity) -> bytes:
    return f"{json.dumps({'format': FORMAT, **identity}, indent=2)}\n".encode()


def read_identity(path: Path) -> Identity | None:
    """None if there is no such file."""
    try:
        stored: Identity = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError):
        raise StartupError(
            f"{path} is damaged or not from tilewire batch; restore it or choose another --output"
        ) from None
    if newer:
        raise StartupError(
            f"{path} has format {stored['format']}, and this release reads up to {FORMAT}; "
            "upgrade tilewire"
        )
    return stored


def check_same(stored: Identity, now: Identity, path: Path) -> None:
    """Compares the fields that `now` has, so it can be called before the model is known."""
    changes = [
        f"{name} was {quoted(stored.get(name))} and is now {quoted(value)}"
        for name, value in now.items()
        if stored.get(name) != value
    ]
    if changes:
        raise StartupError(
            f"the output holds answers of another job: {'; '.join(changes)}. "
            f"Resume with the settings in {path}, or choose another --output"
        )
