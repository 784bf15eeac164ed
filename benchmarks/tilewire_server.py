"""`tilewire serve` with its defaults, driven over streamed HTTP."""

import asyncio
import base64
import json
import re
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.workload import ANSWER_TOKENS, MODEL, PHOTO, PROMPTS, QUESTION


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    decode_rate: float
    prompt_tokens: int


class Server:
    def __init__(self, session: aiohttp.ClientSession, pid: int) -> None:
        self._session = session
        self._process = psutil.Process(pid)

    async def photo(self) -> Timing:
        url = f"data:image/jpeg;base64,{base64.b64encode(PHOTO).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}}
        return await self._ask([image, {"type": "text", "text": QUESTION}])

    async def many_streams_rate(self) -> float:
        start = time.perf_counter()
        await asyncio.gather(*map(self._ask, PROMPTS))
        return len(PROMPTS) * ANSWER_TOKENS / (time.perf_counter() - start)

    async def fill_the_kv_cache(self) -> None:
        await asyncio.gather(*(self._ask("7" * 1000, tokens=2) for _ in range(36)))

    def peak_bytes(self) -> int:
        """Each process's peak resident size, added up, so shared libraries count repeatedly."""
        processes = [self._process, *self._process.children(recursive=True)]
        statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)))

    async def _ask(self, content: Any, tokens: int = ANSWER_TOKENS) -> Timing:
        body = {
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_salt": secrets.token_hex(),  # no cache may help
        }
        start, times = time.perf_counter(), []
        async with self._session.post("/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    last = line
        usage = json.loads(last.removeprefix(b"data: "))["usage"]
        if usage["completion_tokens"] != tokens or usage["prompt_tokens_details"]["cached_tokens"]:
            raise RuntimeError(f"the request did not do the work asked of it: {usage}")
        return Timing(
            times[0] - start, (tokens - 1) / (times[-1] - times[0]), usage["prompt_tokens"]
        )


@asynccontextmanager
async def serve() -> AsyncIterator[Server]:
    command = [sys.executable, "-m", "tilewire", "serve", MODEL, "--port=0", "--grpc-port=0"]
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    try:
        async for line in process.stderr:
            sys.stderr.buffer.write(line)
            if ready := re.search(r"HTTP on (\S+),", line.decode()):
                break
        else:
            raise RuntimeError("the server did not start")
        timeout = aiohttp.ClientTimeout(total=1800)
        async with aiohttp.ClientSession(
            ready[1], raise_for_status=True, timeout=timeout
        ) as session:
            yield Server(session, process.pid)
    finally:
        process.terminate()
        await process.wait()
