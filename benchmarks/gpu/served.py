"""`tilewire serve` with its defaults, every tier on one device, driven over gRPC."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tilewire
from benchmarks.gpu.work import PHOTO, Work
from tests.support.chats import QUESTION

# With its own short system message, the prompt has about 3,400 tokens.
_CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [PHOTO, QUESTION]}]


@dataclass(frozen=True)
class Served:
    prompt_tokens: int
    first_token_seconds: float
    requests_per_second: float


def measure_served(folder: Path, work: Work) -> Served:
    flags = {"load_format": "dummy", "device": work.device.type, "dtype": work.dtype}
    if work.device.type == "cuda":
        flags |= {"encoder_devices": "0", "decoder_devices": "0"}
    with tilewire.local(folder, **flags) as client:

        def answer(tokens: int) -> int:
            usage = client.generate(
                _CHAT,
                temperature=0,
                max_tokens=tokens,
                ignore_eos=True,
                cache_salt=secrets.token_hex(),
            ).usage
            assert (usage.completion_tokens, usage.cached_tokens) == (tokens, 0), usage
            return usage.prompt_tokens

        prompt_tokens, first_token = answer(2), work.seconds(lambda: answer(1))
        start = time.perf_counter()
        with ThreadPoolExecutor(work.clients) as clients:
            list(clients.map(answer, [work.answer] * work.requests))
        return Served(prompt_tokens, first_token, work.requests / (time.perf_counter() - start))
