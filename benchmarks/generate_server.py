"""Serves the `generate` of transformers, or of optimum-intel (OpenVINO), as chat completions.

Requests that arrive together run as one padded batch, to their full length, with the first one's
sampling. One that asks for log probabilities runs alone, greedily and unstreamed, for accuracy.py.
It imports nothing of Tilewire, so that a peer's own Python can run it.
"""

import argparse
import asyncio
import base64
import io
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from aiohttp import web
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

_GATHER_SECONDS = 0.01


@dataclass
class Job:
    body: dict[str, Any]
    tokens: asyncio.Queue[int | Exception] = field(default_factory=asyncio.Queue)
    prompt_tokens: int = 0


@dataclass
class Streamer:
    on_step: Callable[[list[int]], None]

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1:  # otherwise it is the prompt
            self.on_step(tokens.tolist())

    def end(self) -> None:
        pass


class Server:
    def __init__(self, model: Any, processor: Any, dtype: torch.dtype) -> None:
        self._model, self._processor, self._dtype = model, processor, dtype
        self._waiting: asyncio.Queue[Job] = asyncio.Queue()
        processor.tokenizer.padding_side = "left"

    async def chat(self, request: web.Request) -> web.StreamResponse:
        job, response = Job(await request.json()), web.StreamResponse()
        if job.body.get("logprobs"):
            return web.json_response({"choices": [{"logprobs": {"content": self._logprobs(job)}}]})
        self._waiting.put_nowait(job)
        await response.prepare(request)
        for count in range(1, job.body["max_tokens"] + 1):
            if isinstance(token := await job.tokens.get(), Exception):
                raise token
            choice = {"delta": {"content": self._processor.tokenizer.decode(token)}}
            chunk: dict[str, Any] = {"choices": [choice]}
            if count == job.body["max_tokens"]:
                choice["finish_reason"] = "length"
                chunk["usage"] = {"prompt_tokens": job.prompt_tokens, "completion_tokens": count}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        return response

    async def running(self, _application: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._run_batches())
        yield
        task.cancel()

    async def _run_batches(self) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        while True:
            jobs = [await self._waiting.get()]
            await asyncio.sleep(_GATHER_SECONDS)
            while not self._waiting.empty():
                jobs += [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
                await asyncio.sleep(_GATHER_SECONDS)
            try:
                await loop.run_in_executor(thread, self._generate, jobs, loop)
            except Exception as error:
                for job in jobs:
                    job.tokens.put_nowait(error)

    def _generate(self, jobs: list[Job], loop: asyncio.AbstractEventLoop) -> None:
        inputs = self._inputs(jobs)
        for job, mask in zip(jobs, inputs["attention_mask"], strict=True):
            job.prompt_tokens = int(mask.sum())

        def deliver(tokens: list[int]) -> None:
            for job, token in zip(jobs, tokens, strict=True):
                job.tokens.put_nowait(token)

        self._model.generate(
            **inputs,
            max_new_tokens=max(job.body["max_tokens"] for job in jobs),
            **_sampling(jobs[0].body),
            eos_token_id=None,
            streamer=Streamer(lambda tokens: loop.call_soon_threadsafe(deliver, tokens)),
        )

    def _logprobs(self, job: Job) -> list[dict[str, Any]]:
        def entry(token: int, row: torch.Tensor) -> dict[str, Any]:
            spelling = self._processor.tokenizer.convert_ids_to_tokens(token)  # its text may repeat
            return {"bytes": list(spelling.encode()), "logprob": float(row[token])}

        steps = self._model.generate(
            **self._inputs([job]),
            max_new_tokens=job.body["max_tokens"],
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        rows = torch.cat(steps.logits).float().log_softmax(-1)
        likeliest = rows.topk(job.body["top_logprobs"]).indices.tolist()
        return [
            entry(int(row.argmax()), row) | {"top_logprobs": [entry(token, row) for token in top]}
            for row, top in zip(rows, likeliest, strict=True)
        ]

    def _inputs(self, jobs: list[Job]) -> Any:
        texts, images = zip(*map(self._read, jobs), strict=True)
        shown = list(images) if any(images) else None
        inputs = self._processor(text=list(texts), images=shown, padding=True, return_tensors="pt")
        return inputs.to(self._dtype)

    def _read(self, job: Job) -> tuple[str, list[Image.Image]]:
        parts = job.body["messages"][0]["content"]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        content = [part if part["type"] == "text" else {"type": "image"} for part in parts]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        return text, [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


def _sampling(body: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: body.get(name, default)
        for name, default in (("temperature", 1), ("top_p", 1), ("top_k", 0))
    }
    return {"do_sample": True, **settings} if settings["temperature"] else {"do_sample": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--openvino", metavar="FOLDER", help="the model as optimum-cli exports it")
    flags = parser.parse_args()
    dtype = getattr(torch, flags.dtype)
    if flags.openvino:
        from optimum.intel import OVModelForVisualCausalLM

        precision = "bf16" if dtype == torch.bfloat16 else "f32"
        # Its cache has 8 bits by default.
        settings = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": precision}
        model = OVModelForVisualCausalLM.from_pretrained(flags.openvino, ov_config=settings)
        dtype = torch.float32  # of its inputs
        # It needs transformers 4, where the faster image processor is not the default.
        processor = AutoProcessor.from_pretrained(flags.model, use_fast=True)
    else:
        model = AutoModelForImageTextToText.from_pretrained(flags.model, dtype=dtype)
        processor = AutoProcessor.from_pretrained(flags.model)
    server = Server(model, processor, dtype)

    async def models(_request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": flags.model}]})

    application = web.Application(client_max_size=64 << 20)
    application.cleanup_ctx.append(server.running)
    application.add_routes(
        [web.post("/v1/chat/completions", server.chat), web.get("/v1/models", models)]
    )
    web.run_app(application, host="127.0.0.1", port=flags.port, shutdown_timeout=1)


if __name__ == "__main__":
    main()
