"""Which replica gets what. Plain functions, which give the same answer in every gateway."""

from collections.abc import Mapping
from itertools import pairwise

from tilewire.hashing import digest

_LEAST_SHARE = 4  # tiles. Each encoder decodes the whole image, which fewer would not pay for.


def spread(
    image_key: bytes, tiles: int, loads: Mapping[str, int], slack: int
) -> list[tuple[range, str]]:
    """Ranges of tiles, each for another encoder, by rendezvous hashing.

    An encoder with over `slack` tiles more than the least loaded is left out.
    """
    count = max(1, min(len(loads), tiles // _LEAST_SHARE))
    edges = [-(-tiles * index // count) for index in range(count + 1)]
    unused, shares = list(loads), []
    for index, (first, end) in enumerate(pairwise(edges)):
        unused.sort(key=lambda encoder: digest(image_key, index, encoder))
        shares.append((range(first, end), unused.pop()))

    # Only the overloaded encoders' ranges move, so that the others still meet their caches.
    fit = [encoder for encoder, load in loads.items() if load <= min(loads.values()) + slack]
    for index, (share, encoder) in enumerate(shares):
        if encoder not in fit:
            taken = {holder for _, holder in shares}
            shares[index] = share, min(fit, key=lambda other: (other in taken, loads[other]))
    return shares


def choose_decoder(conversation: bytes, last: str, loads: Mapping[str, int], slack: int) -> str:
    """Where the conversation `last` went, or else hashes to, unless that is busier by `slack`."""
    home = last if last in loads else max(loads, key=lambda decoder: digest(conversation, decoder))
    idlest = min(loads, key=loads.__getitem__)
    return home if loads[home] <= loads[idlest] + slack else idlest
