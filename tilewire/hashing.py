"""The hash behind cache keys, fingerprints and routing."""

import hashlib


def digest(*parts: bytes | str | int) -> bytes:
    """SHA-256 over the parts, each after its length, so that no two lists hash alike."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode()
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.digest()
