"""`tilewire serve` with its defaults, every tier on one device, driven over gRPC."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.work import PHOTO, Work
from tests.support.chats import QUESTION
from tests.support.processes import serve

# With its own short system message, the prompt has about 3,400 tokens.
_CHAT = [("system", "Be brief."), ("user", PHOTO, QUESTION)]


@dataclass(frozen=True)
class Served:
    prompt_tokens: int
    first_token_seconds: float
    requests_per_second: float


def measure_served(folder: Path, work: Work) -> Served:
    flags = ["--load-format=dummy", f"--device={work.device.type}"]
    if work.device.type == "cuda":
        flags += ["--encoder-devices=0", "--decoder-devices=0"]
    with redirect_stdout(sys.stderr), serve(folder, *flags, dtype=work.dtype) as service:

        def answer(tokens: int) -> int:
            usage = service.generate(_CHAT, max_tokens=tokens).usage  # a new salt
            assert (usage.completion_tokens, usage.cached_tokens) == (tokens, 0), usage
            return usage.prompt_tokens

        prompt_tokens, first_token = answer(2), work.seconds(lambda: answer(1))
        start = time.perf_counter()
        with ThreadPoolExecutor(work.clients) as clients:
            list(clients.map(answer, [work.answer] * work.requests))
        return Served(prompt_tokens, first_token, work.requests / (time.perf_counter() - start))
