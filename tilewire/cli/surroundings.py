"""Makes up for what a shell, a scheduler or a service manager may hand a process."""

import os
import re
import resource
import sys
import tempfile
from contextlib import suppress

from tilewire.errors import StartupError

_ENOUGH_FILES = 1 << 20
# gRPC and torch read such a path as a URL, and a socket's has about 100 bytes at most.
_PLAIN_PATH = re.compile(r"[\w./+-]{1,64}", re.ASCII)


def open_closed_streams() -> None:
    """Or the next file or socket would take the stream's number, and get its output."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: PTH123, SIM115


def raise_file_limit() -> None:
    """Each connection is a file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """For sockets, and the files through which processes meet."""
    try:
        usual = tempfile.gettempdir()
        parent = usual if _PLAIN_PATH.fullmatch(usual) else "/tmp"
        return tempfile.TemporaryDirectory(prefix="tilewire-", dir=parent)
    except OSError as error:
        raise StartupError(
            f"cannot make a temporary folder ({error}); set TMPDIR to a writable one, "
            "with a path of up to 64 letters, digits and slashes"
        ) from error
