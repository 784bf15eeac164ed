"""What lower precision costs, on real photos, for any server that gives log probabilities.

    python -m benchmarks.accuracy record exact.json 'tilewire serve MODEL --port {port} ...'
    python -m benchmarks.accuracy compare exact.json rounded.json

Two greedy answers are compared at each position up to the first where they differ, that one too.
"""

import base64
import io
import json
import math
import urllib.request
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import mean, quantiles

import click
from PIL import Image, ImageOps

from benchmarks.engines import PAST_PROXIES, started
from benchmarks.stopping import scratch_folder
from benchmarks.workload import PANORAMA, PHOTOS
from tilewire.bench.table import markdown
from tilewire.bench.trace import BenchError
from tilewire.cli.flag_types import OutputFile

_FILES = [
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png"),
    *("coins.png", "motorcycle_left.png", "page.png", "rocket.jpg"),
]
_QUESTIONS = [
    "Describe this image in detail.",
    "What colours do you see, and where?",
    "Write a caption of two sentences.",
    "Where might this have been taken? Explain.",
    "List the objects in the picture.",
    "Write a short story about this picture.",
]
_LEAST_MASS = 1e-6

Position = dict[str, float]  # log probabilities of the likeliest tokens, the chosen one first


def _photos() -> Iterator[bytes]:
    for name in _FILES:
        file = io.BytesIO()
        ImageOps.fit(Image.open(PHOTOS / name).convert("RGB"), PANORAMA).save(file, "PNG")
        yield file.getvalue()


def _answer(url: str, image: bytes, question: str) -> list[Position]:
    source = {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"}
    content = [{"type": "image_url", "image_url": source}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 32}
    data = json.dumps(body | {"logprobs": True, "top_logprobs": 20}).encode()
    request = urllib.request.Request(
        f"{url.removesuffix('/v1')}/v1/chat/completions", data, {"content-type": "application/json"}
    )
    with PAST_PROXIES.open(request, timeout=600) as response:
        positions = json.load(response)["choices"][0]["logprobs"]["content"]
    # Where two tokens tie, the answer may go on with the one that is listed second.
    return [{str(t["bytes"]): t["logprob"] for t in (at, *at["top_logprobs"])} for at in positions]


def _pairs(exact: list[Position], found: list[Position]) -> Iterator[tuple[bool, float]]:
    """Whether the chosen tokens agree, and the KL divergence."""
    for one, other in zip(exact, found, strict=False):
        shared = [(math.exp(one[token]), math.exp(other[token])) for token in one if token in other]
        rest = [max(_LEAST_MASS, 1 - sum(pair[side] for pair in shared)) for side in (0, 1)]
        agree = next(iter(one)) == next(iter(other))
        yield agree, sum(p * math.log(p / q) for p, q in [*shared, rest])
        if not agree:
            return


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("output", type=OutputFile())
@click.argument("server")
def record(output: Path, server: str) -> None:
    """SERVER is a URL, or a command with {port} in it."""
    try:
        with scratch_folder() as logs, started("server", server, logs) as engine:
            answers = [_answer(engine.url, *pair) for pair in product(_photos(), _QUESTIONS)]
        output.write_text(json.dumps(answers))
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from error


@main.command()
@click.argument("reference", type=click.Path(exists=True, path_type=Path))
@click.argument("others", type=click.Path(exists=True, path_type=Path), nargs=-1)
def compare(reference: Path, others: tuple[Path, ...]) -> None:
    lines = [
        [
            "Answers",
            "Same as the reference",
            "Positions",
            "Top-1 agreement (%)",
            "Mean KL",
            "KL p99",
        ]
    ]
    exact = json.loads(reference.read_text())
    for path in others:
        both = zip(exact, json.loads(path.read_text()), strict=True)
        agree, kl = zip(*(pair for answers in both for pair in _pairs(*answers)), strict=True)
        cells = f"{100 * mean(agree):.1f}", f"{mean(kl):.2g}", f"{quantiles(kl, n=100)[98]:.2g}"
        same = len(exact) - agree.count(False)  # an answer is followed to its first difference
        lines.append([path.stem, f"{same} of {len(exact)}", f"{len(kl):,}", *cells])
    print(markdown(lines))


if __name__ == "__main__":
    main()
