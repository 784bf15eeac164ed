"""A fleet's two speed targets: throughput under overload, and one image over two encoders."""

import asyncio
import base64
import json
import os
import random
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import aiohttp
import click

from benchmarks.engines import Engine, started, tilewire_command
from benchmarks.figures import Limited
from benchmarks.stopping import scratch_folder
from benchmarks.workload import MODEL, PHOTO, questions
from tilewire.bench.table import figure, markdown
from tilewire.bench.trace import BenchError
from tilewire.model.files import locate

_CLIENTS, _OVERLOAD = 500, 10
_ROOM = _CLIENTS // _OVERLOAD  # one-tile requests that may wait
_PEAK_CLIENTS = (4, 16, _ROOM)
_TOKENS, _PHOTOS = 8, 3
_LEAD_SECONDS, _SECONDS, _ANSWER_SECONDS = 5, 25, 300


@dataclass
class Load:
    """Clients that each send one request at a time, and pause for a random while between them."""

    url: str
    body: dict[str, object]
    answers: list[float] = field(default_factory=list)  # when each was complete
    refusals: list[float] = field(default_factory=list)  # how long each took

    async def run(self, clients: int, mean_pause: float) -> None:
        """Counts only after a lead, in which the queues fill."""
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS),
            ) as session,
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(self._client(session, mean_pause)) for _ in range(clients)]
            await asyncio.sleep(_LEAD_SECONDS)
            self.answers, self.refusals = [], []
            await asyncio.sleep(_SECONDS)
            for task in tasks:
                task.cancel()

    @property
    def rate(self) -> float:
        """From the first answer to the last, so that the window's edges cut none in half."""
        if len(self.answers) < 2:
            raise BenchError(f"only {len(self.answers)} answers came in {_SECONDS} s")
        return (len(self.answers) - 1) / (self.answers[-1] - self.answers[0])

    async def _client(self, session: aiohttp.ClientSession, mean_pause: float) -> None:
        while True:
            await asyncio.sleep(mean_pause * random.expovariate(1))
            body, sent = self.body | {"cache_salt": secrets.token_hex()}, time.perf_counter()
            async with session.post(f"{self.url}/v1/chat/completions", json=body) as response:
                reply = await response.json()
            if response.status == 429 and "Retry-After" in response.headers:
                self.refusals.append(time.perf_counter() - sent)
            elif response.status == 200 and reply["usage"]["completion_tokens"] == _TOKENS:
                self.answers.append(time.perf_counter())
            else:
                raise BenchError(f"neither a whole answer nor a clean refusal: {reply}")


def overload(model: str, rounds: int, scratch: Path) -> Iterator[Limited]:
    (question,) = questions(1, PHOTO)
    url = f"data:image/jpeg;base64,{base64.b64encode(question.image).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": question.text},
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": _TOKENS}
    body |= {"temperature": 0, "ignore_eos": True}
    command = tilewire_command(model, f"--max-queued-tiles={_ROOM}")
    with started("overload", command, scratch) as engine:

        def measure(clients: int, mean_pause: float = 0) -> float:
            asyncio.run((load := Load(engine.url, body)).run(clients, mean_pause))
            offered = (len(load.answers) + len(load.refusals)) / _SECONDS
            note = f"{clients} clients: {figure(offered)} offered/s, {figure(load.rate)} answered/s"
            if load.refusals:
                note += f", median refusal in {figure(1e3 * median(load.refusals))} ms"
            megabytes = sum(process.memory_info().rss for process in engine.processes()) >> 20
            print(f"{note}, {megabytes:,} MiB", file=sys.stderr)
            return load.rate

        rates = {clients: measure(clients) for clients in _PEAK_CLIENTS}
        best = max(rates, key=rates.__getitem__)
        peaks, overloaded = [], []
        for number in range(rounds):
            peaks.append(measure(best) if number else rates[best])
            # Those who wait for an answer send nothing, so the others make up the whole rate.
            overloaded.append(measure(_CLIENTS, (_CLIENTS - _ROOM) / (_OVERLOAD * peaks[-1])))
    title = f"Answers to {_CLIENTS} clients at {_OVERLOAD} times capacity"
    yield Limited(title, "requests/s", overloaded, peaks, f"peak at {best} clients", least=0.9)


def two_encoders(model: str, rounds: int, scratch: Path) -> Iterator[Limited]:
    """By the first token of a decoder with almost no arithmetic, which needs no third core."""
    folder = _with_a_hollow_decoder(model, scratch / "hollow")
    with ExitStack() as stack:
        engines = []
        for count in 1, 2:
            command = tilewire_command(folder, "--load-format=dummy", f"--encoders={count}")
            engine = stack.enter_context(started(str(count), command, scratch, OMP_NUM_THREADS="1"))
            _give_each_encoder_a_core(engine)
            engine.ask(questions(1, PHOTO, 1))
            engines.append(engine)
        times = [
            [median(t.first_token for t in e.ask(questions(_PHOTOS, PHOTO, 1))) for e in engines]
            for _ in range(rounds)
        ]
    one, two = zip(*times, strict=True)
    yield Limited("A 13-tile photo on one encoder", "s", one, two, "on two", least=1.7)


def _with_a_hollow_decoder(model: str, folder: Path) -> Path:
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(locate(model, weights=False), folder, ignore=weights)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 1, "intermediate_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _give_each_encoder_a_core(engine: Engine) -> None:
    encoders = [process for process in engine.processes() if "encoder" in process.cmdline()]
    if len(cores := sorted(os.sched_getaffinity(0))) < len(encoders):
        raise BenchError(f"{len(encoders)} encoders need as many cores, but there are {len(cores)}")
    for encoder, core in zip(encoders, cores, strict=False):
        for thread in encoder.threads():
            os.sched_setaffinity(thread.id, {core})


ROWS = {"overload": overload, "encoders": two_encoders}


@click.command(help=__doc__)
@click.option("--row", "rows", type=click.Choice(ROWS), multiple=True, help="By default, all.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--model", default=MODEL, show_default=True, help="One of the SmolVLM family.")
def main(rows: tuple[str, ...], rounds: int, model: str) -> None:
    lines = [["Case", "Measured", "Against", "Ratio (%)", "Target", "Met"]]
    with scratch_folder() as scratch:
        for row in rows or ROWS:
            lines += [found.cells() for found in ROWS[row](model, rounds, scratch)]
    print(markdown(lines))


if __name__ == "__main__":
    main()
