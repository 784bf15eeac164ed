"""`tilewire bench`: its options."""

import json
import os
import re
import secrets
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from tilewire.cli.flag_types import Number, OutputFile, Text
from tilewire.cli.flags import flag, option
from tilewire.cli.process import INTERRUPTED, SOME_FAILED, run_process
from tilewire.errors import stopping_the_start
from tilewire.tiles import Size

if TYPE_CHECKING:
    from PIL.Image import Image

    from tilewire.bench.session import Session
    from tilewire.bench.workload import Workload

_COUNT, _POSITIVE = click.IntRange(1), Number(0, 1e9, min_open=True)
_PLOT_ENDINGS = (".png", ".svg", ".pdf")
_MAX_SIDE = 16384
# With the seed, they repeat a run. Not the key or the extra body, which may be secret.
_RECORDED = (
    "concurrency", "request_rate", "num_prompts", "num_warmups", "prompt", "max_tokens",
    "ignore_eos", "image_size", "image", "repeat_share", "max_dynamic_patch",
)  # fmt: skip


def _server(text: str) -> str:
    from tilewire.bench.trace import Target

    remedy = "give a URL such as http://127.0.0.1:8000, or HOST:PORT for gRPC"
    try:
        if Target(text).is_http:
            _ = urlsplit(text).port  # reading it checks it
        elif "/" in text and not text.startswith(("dns:", "unix:")):
            raise ValueError("it has a slash, but not http:// or https://")
    except ValueError as error:
        raise ValueError(f"{text!r} is not an address ({error}); {remedy}") from None
    return text


def _weighted_size(text: str) -> tuple[Size | None, float]:
    match = re.fullmatch(r"(?:([1-9]\d*)x([1-9]\d*)|none)(?::(\d+(?:\.\d+)?))?", text.lower())
    if not match or not (weight := float(match[3] or 1)):
        raise ValueError(f"{text!r} is not like 640x480, 640x480:3 (a weight above 0) or none")
    size = (int(match[1]), int(match[2])) if match[1] else None
    if size and max(size) > _MAX_SIDE:
        raise ValueError(f"{text!r} has a side of over {_MAX_SIDE:,} pixels; make it smaller")
    return size, weight


def _one_load(kind: Callable[[str], object]) -> Callable[[str], object]:
    def read(text: str) -> object:
        if "," in text:  # as a list, 1,5 or 1,000 could be misread
            raise ValueError(f"{text!r} has a comma; give one number, and repeat the flag for more")
        return kind(text)

    return read


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError('it must be a JSON object, such as {"top_k": 1}')
    return value


_OPTIONS = [
    option(
        "server",
        "The URL of an OpenAI-compatible server, or HOST:PORT for Tilewire's gRPC.",
        type=_server,
        default="http://127.0.0.1:8000",
        metavar="ADDRESS",
    ),
    option("model", "The name to ask for. By default, the server's first.", metavar="NAME"),
    option("api-key", "Sent as a bearer token.", metavar="KEY"),
    option(
        "concurrency",
        "A load of this many clients in a closed loop. Repeat it for each. By default, 1.",
        type=_one_load(_COUNT),
        metavar="N",
        multiple=True,
    ),
    option(
        "request-rate",
        "A load of Poisson arrivals, this many a second. Repeat it for each.",
        type=_one_load(_POSITIVE),
        metavar="RATE",
        multiple=True,
    ),
    option("num-prompts", "Requests in each load.", type=_COUNT, default=16),
    option("num-warmups", "Untimed requests before all.", type=click.IntRange(0), default=1),
    option(
        "prompt",
        "The text, after a number that differs.",
        type=Text(),
        default="Describe this image.",
    ),
    option("max-tokens", "The length of each answer.", type=_COUNT, default=64),
    option("ignore-eos/--no-ignore-eos", "Ask for answers of that full length.", default=True),
    option(
        "image-size",
        "A size in the mix, or none for only text. Repeat it for each.",
        type=_weighted_size,
        multiple=True,
        default=["640x480"],
        metavar="WxH[:WEIGHT]",
    ),
    flag("image", help="A photo to make the images from, in place of noise. Repeat it for each."),
    option(
        "repeat-share",
        "The share of images that repeat an earlier one. The rest are fresh.",
        type=Number(0, 1),
        default=0.0,
    ),
    flag("max_dynamic_patch", help="The most tiles in an image's grid. By default, the server's."),
    option("goal-first-token-ms", "For goodput: the latest first token.", type=_POSITIVE),
    option("goal-per-token-ms", "For goodput: the slowest mean of the rest.", type=_POSITIVE),
    option("extra-body", "More fields for HTTP requests.", type=_json_object, metavar="JSON"),
    option("timeout", "Seconds that one request may take.", type=_POSITIVE, default=1800),
    option("seed", "The same again sends the same requests. By default, random.", type=int),
    option("output-json", "A file for the figures and every request's times.", type=OutputFile()),
    option("plot", "A PNG, SVG or PDF file to draw. It needs matplotlib.", type=OutputFile()),
]


def _bench(output_json: Path | None, plot: Path | None, **values: Any) -> None:
    # Here, since every tier's process loads this module.
    from tilewire.bench.reports import report
    from tilewire.bench.trace import BenchError

    _check_outputs(output_json, plot, values["image"])
    session, rates, requests = _session(values), values["request_rate"], values["num_prompts"]
    clients = values["concurrency"] or (() if rates else (1,))
    _check_requests(requests, max(clients, default=0), session.workload)
    flags = {name: values[name] for name in _RECORDED}

    async def main() -> None:
        try:
            with stopping_the_start(BenchError):
                await session.run(clients, rates, requests, values["num_warmups"])
        finally:
            is_saved = bool(session.runs) and report(session, flags, output_json, plot)
        if not is_saved:
            os._exit(1)
        if any(run.summary.errors for run in session.runs):
            os._exit(SOME_FAILED)

    run_process("tilewire", main(), "warning", status_if_stopped=INTERRUPTED)


def _check_requests(requests: int, clients: int, workload: "Workload") -> None:
    if clients > requests:
        raise click.UsageError(
            f"{requests} requests cannot occupy {clients} clients; "
            f"raise --num-prompts to {clients} or more"
        )
    present = set(workload.sizes_among(requests))
    if absent := [size for size, _ in workload.sizes if size not in present]:
        name = "x".join(map(str, absent[0] or ["none"]))
        raise click.UsageError(
            f"{requests} requests leave none for --image-size {name}; "
            "raise --num-prompts, or its weight"
        )


def _check_outputs(output_json: Path | None, plot: Path | None, images: Sequence[Path]) -> None:
    """Before the run, which may be long."""
    taken = {os.path.realpath(path): "--image" for path in images}
    for name, path in ("--output-json", output_json), ("--plot", plot):
        if path and (other := taken.setdefault(os.path.realpath(path), name)) != name:
            raise click.UsageError(f"{name} would overwrite {other} {path}; choose another file")
    if plot and plot.suffix.lower() not in _PLOT_ENDINGS:
        raise click.UsageError(f"--plot {plot} must end in one of {', '.join(_PLOT_ENDINGS)}")
    if plot and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib; install it, or tilewire's plot extra")


def _session(values: dict[str, Any]) -> "Session":
    from tilewire.bench.session import Session
    from tilewire.bench.summary import Goal
    from tilewire.bench.trace import Target
    from tilewire.bench.workload import Workload

    names = "server", "model", "api_key", "ignore_eos", "max_dynamic_patch", "timeout"
    target = Target(**{name: values[name] for name in names}, extra_body=values["extra_body"] or {})
    if target.extra_body and not target.is_http:
        raise click.UsageError("--extra-body is for HTTP; leave it out, or give --server a URL")
    if values["image"] and not any(size for size, _ in values["image_size"]):
        raise click.UsageError("--image is unused with only --image-size none; leave one out")
    photos = [_photo(path) for path in values["image"]]
    workload = Workload(
        values["prompt"], values["max_tokens"], values["image_size"], photos, values["repeat_share"]
    )
    goal = Goal(values["goal_first_token_ms"], values["goal_per_token_ms"])
    seed = secrets.randbits(32) if values["seed"] is None else values["seed"]
    return Session(target, workload, goal, seed)


def _photo(path: Path) -> "Image":
    from PIL import Image

    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise click.BadParameter(f"{error}; give a JPEG or a PNG", param_hint="--image") from None


bench = click.Command(
    "bench",
    callback=_bench,
    params=[*_OPTIONS],
    help="Measure a running server's latency, throughput and goodput.",
)
