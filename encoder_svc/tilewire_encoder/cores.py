"""Divides a CPU's threads among the passes through the tower that are under way.

Threads that share a pass wait for each other a hundred times, and longest where other work takes
one's core. So two passes run side by side, and one that is left alone spreads out again.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Cores:
    def __init__(self, count: int) -> None:
        self.count = count
        self._passes: list[int] = []  # their threads, oldest first

    @contextmanager
    def sharing(self) -> Iterator[None]:
        self._passes.append(threading.get_ident())
        try:
            self.take_share()
            yield
        finally:
            self._passes.remove(threading.get_ident())

    def take_share(self) -> None:
        """Within `sharing`. torch keeps the number of threads apart for each one that sets it."""
        passes = self._passes.copy()
        each, spare = divmod(self.count, len(passes))
        share = max(1, each + (passes.index(threading.get_ident()) < spare))
        if share != torch.get_num_threads():
            torch.set_num_threads(share)
