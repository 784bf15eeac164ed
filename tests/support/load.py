"""A load whose every answer is known."""

import random
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for

from tests.support.chats import ASTRONAUT, CAT, COFFEE, ROCKET, ask, opened, saved
from tests.support.processes import text_and_tokens


def small_chats():
    sizes = [(56, 56), (120, 60), (160, 120), (40, 170)]
    photos = [
        saved(opened(photo).resize(size), "JPEG")
        for photo, size in zip((ASTRONAUT, CAT, COFFEE, ROCKET), sizes, strict=True)
    ]
    rng = random.Random(0)
    return [ask(*rng.sample(photos, i % 3), "word " * rng.randrange(8) + "?") for i in range(12)]


class CheckedLoad:
    """Streams greedy answers, and raises unless each is just what it was when undisturbed."""

    def __init__(self, service, clients=32):
        self.sent = 0
        self._service = service
        self._pool = ThreadPoolExecutor(clients)
        self._rng = random.Random(0)
        self._chats = small_chats()
        self._undisturbed = [text_and_tokens(service.stream(chat)) for chat in self._chats]

    def send(self, count):
        """Returns the futures."""
        rng = self._rng
        picks = [(rng.randrange(len(self._chats)), str(rng.randrange(500))) for _ in range(count)]
        futures = [self._pool.submit(self._one, *pick) for pick in picks]
        self.sent += count
        return futures

    def around(self, disturb, count):
        """Calls `disturb` at a random point within so many requests."""
        futures = self.send(count)
        futures[self._rng.randrange(count // 3)].result()
        disturb()
        for future in futures:
            future.result()

    def until(self, wait):
        """Keeps a little traffic going while `wait` runs."""
        with ThreadPoolExecutor(1) as waiter:
            waiting = waiter.submit(wait)
            while not wait_for([waiting], 0.2).done:
                self.send(1)[0].result()
            waiting.result()

    def _one(self, which, salt):
        answer = text_and_tokens(self._service.stream(self._chats[which], salt=salt))
        assert answer == self._undisturbed[which]
