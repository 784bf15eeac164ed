"""The two rules that every worker's queue follows: whose turn it is, and who gets in."""

_PASSING_FACTOR = 8


def turn_of(work_done: int, size: int) -> int:
    """Lowest first. Small work passes large, but only until the queue has done a multiple of it."""
    return work_done + _PASSING_FACTOR * size


def weight_of(size: int, bound: int) -> int:
    """No request counts for more than half a queue: it can always get in, and never fills it."""
    return min(size, -(-bound // 2))


def bound_for(bound: int, admitted: bool) -> int:
    """A request that lost its replica is not refused as a new one would be."""
    return 2 * bound if admitted else bound
