"""Prompts and images that were all that a replica worked on when it was lost."""

import math
import time

from tilewire.errors import Reason, RequestError

SECONDS = 600


class Quarantine:
    """An entry costs a replica's death, so there are never many."""

    def __init__(self) -> None:
        self._ends: dict[bytes, tuple[float, str]] = {}

    def __bool__(self) -> bool:
        """False on almost every day, when no key needs to be hashed."""
        self._ends = {key: each for key, each in self._ends.items() if each[0] > time.monotonic()}
        return bool(self._ends)

    def add(self, key: bytes, tier: str) -> RequestError:
        self._ends[key] = time.monotonic() + SECONDS, tier
        return _refusal(tier, SECONDS)

    def check(self, key: bytes) -> None:
        end, tier = self._ends.get(key, (0, ""))
        if (left := end - time.monotonic()) > 0:
            raise _refusal(tier, left)


def _refusal(tier: str, seconds: float) -> RequestError:
    return RequestError(
        Reason.QUARANTINED,
        f"two {tier}s were lost while they worked on it, the second on nothing else, so it is "
        f"refused for {math.ceil(seconds)} s; change it, and report it with the {tier}'s log",
    )
