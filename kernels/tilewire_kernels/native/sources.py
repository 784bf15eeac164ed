"""Ties a build of the kernels to its sources. setup.py runs this file too, before any install."""

import zlib
from pathlib import Path


def checksum() -> int:
    """Of the headers beside this file. 0 in an install that has none."""
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.h")))))
