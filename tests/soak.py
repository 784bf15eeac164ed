"""Mixed requests with random sampling and cancellations, at TP 4. `make soak` sends 10,000."""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.chats import ROCKET, ask
from tests.support.internvl import InternVl
from tests.support.load import small_chats
from tests.support.processes import serve, tokens
from tilewire.errors import Reason, RequestError

CLIENTS = 64
# Blocks for 2,560 tokens and room for 80 tiles, so that requests are preempted and wait.
FLAGS = [
    "--tp=4",
    "--max-num-batched-tokens=256",
    "--kv-cache-memory-bytes=1280KiB",
    "--embedding-buffer-bytes=160KiB",
    "--max-queued-tiles=4096",  # so that nobody is refused
]


def soak(service, requests):
    """Returns how the requests ended. Raises if one hangs, fails, is garbled or leaks."""
    chats = small_chats()
    undisturbed = [tokens(service.generate(chat, max_tokens=16)) for chat in chats]

    def one(seed):
        rng = random.Random(seed)
        which, length, fate = rng.randrange(len(chats)), rng.randint(1, 16), rng.random()
        options = {"max_tokens": length, "salt": str(rng.randrange(20))}
        if fate < 0.02:
            try:
                service.generate(ask(ROCKET[:-4000]), **options)
            except RequestError as error:
                if error.reason is Reason.INVALID_IMAGE:
                    return "refused for a damaged image"
                raise
            raise AssertionError("a damaged image was accepted")
        if fate < 0.22:
            stream = service.stream(chats[which], **options)
            time.sleep(rng.random() * 0.2) if rng.random() < 0.5 else next(stream)
            stream.cancel()
            return "cancelled"
        if fate < 0.6:
            assert tokens(service.generate(chats[which], **options)) == undisturbed[which][:length]
            return "greedy, and as when alone"
        options |= {
            "temperature": rng.uniform(0.1, 2),
            "top_k": rng.choice([0, 1, 20]),
            "top_p": rng.choice([1, 0.5]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "min_tokens": rng.randint(0, length),
            "stop_token_ids": rng.sample(range(300), 20),
        }
        answer = tokens(service.generate(chats[which], **options))
        assert max(1, options["min_tokens"]) <= len(answer) <= length
        return "sampled"

    with ThreadPoolExecutor(CLIENTS) as pool:
        endings = Counter(pool.map(one, range(requests)))
    service.wait_until_nothing_is_held()
    return endings


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = InternVl(Path(folder), heads=(14, 2))
        with serve(model.original, *FLAGS) as running:
            start = time.monotonic()
            outcome = soak(running, int(sys.argv[1]) if sys.argv[1:] else 10_000)
            preemptions = running.state("decoder").preemptions
    print(f"{dict(outcome)}; {preemptions} preemptions; {time.monotonic() - start:.0f} s; no leak")
