"""Holds `tilewire plan` against this machine, and measures the costs that it takes as constants."""

import random
import re
import subprocess
import sys
import time
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.engines import Engine, started, tilewire_command
from benchmarks.figures import median_seconds
from benchmarks.stopping import scratch_folder
from benchmarks.workload import MODEL, PHOTOS, questions
from tests.support.fleet import get, metric
from tests.support.real_shapes import write_config
from tilewire.bench.summary import Goal, Summary
from tilewire.bench.table import figure, markdown
from tilewire.bench.workload import Workload
from tilewire.model.catalog import describe
from tilewire.model.files import locate
from tilewire.planning.question import MEASURED_PROMPT
from tilewire.tiles import Size
from tilewire_encoder.pixels import cut_tiles

BATCH = 8
# title: (image size, tile budget, output tokens, requests)
WORKLOADS = {
    "5 tiles in, 16 tokens out": ((1024, 256), 16, 16, 12),
    "1 tile in, 512 tokens out": ((512, 512), 1, 512, 24),
}


def _first_token(engine: Engine, asked: Workload) -> tuple[float, int]:
    traces = engine.ask(asked.questions(5, random.Random()))
    return median(t.first_token or 0 for t in traces), traces[0].prompt_tokens or 0


def measure_rates(engine: Engine) -> dict[str, float]:
    """As docs/planning.md tells users to."""
    seconds, tokens = _first_token(engine, Workload("word " * MEASURED_PROMPT, 1, [(None, 1)]))
    lone = median(t.per_token or 0 for t in engine.ask(questions(3, None)))
    before = _tower_metrics(engine)
    engine.ask(questions(10, (512, 512), 1))
    tiles, busy = np.subtract(_tower_metrics(engine), before)
    return {"tiles": tiles / busy, "prefill-tokens": tokens / seconds, "decode-tokens": 1 / lone}


def _tower_metrics(engine: Engine) -> list[float]:
    text = get(f"{engine.url}/metrics")
    return [
        metric(text, "tilewire_encoder_tiles_total", source="tower"),
        metric(text, "tilewire_encoder_busy_seconds_total"),
    ]


def predicted(rates: dict[str, float], size: Size, budget: int, text: int, output: int) -> float:
    flags = [f"--{name}-per-second={rate}" for name, rate in rates.items()]
    flags += [f"--image-size={size[0]}x{size[1]}", f"--max-dynamic-patch={budget}"]
    flags += [f"--text-tokens={text}", f"--output-tokens={output}", f"--max-num-seqs={BATCH}"]
    command = [sys.executable, "-m", "tilewire", "plan", MODEL, "--gpu=cpu", "--request-rate=1"]
    report = " ".join(subprocess.check_output([*command, *flags], text=True).split())
    return float(re.findall(r"at (\S+) requests/s for each server", report)[0])


def _server(logs: Path, budget: int) -> AbstractContextManager[Engine]:
    flags = f"--max-num-seqs={BATCH}", f"--max-dynamic-patch={budget}"
    return started("tilewire", tilewire_command(MODEL, *flags), logs)


def predictions(logs: Path) -> None:
    with _server(logs, 1) as engine:  # one tile, so that no prefill runs beside the tower
        rates = measure_rates(engine)
    print(", ".join(f"{figure(rate)} {name}" for name, rate in rates.items()), "a second")
    tiling = describe(locate(MODEL, weights=False)).tiling
    photos = [Image.open(PHOTOS / "rocket.jpg")]
    rows = [["Workload", "Predicted (requests/s)", "Measured", "Error"]]
    for title, (size, budget, output, count) in WORKLOADS.items():
        workload = Workload("Describe it.", output, [(size, 1)], photos)
        with _server(logs, budget) as engine:
            traces = engine.ask(workload.questions(count, random.Random()), 2 * BATCH)
        image_tokens = tiling.plan(size, budget).tiles * tiling.rows_per_tile
        text = (traces[0].prompt_tokens or 0) - image_tokens
        guess = predicted(rates, size, budget, text, output)
        summary = Summary.of(title, traces, Goal())
        print(f"{title}: between tokens (ms), {summary.inter_token_ms}")
        truth = summary.requests_per_second
        rows.append([title, figure(guess), figure(truth), f"{guess / truth - 1:+.0%}"])
    print(markdown(rows))


def constants(folder: Path) -> None:
    """With InternVL's tiling, and layers so small that the gateway has work to do."""
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    language = small | {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 1024}
    model = write_config(
        folder / "model", "InternVL3-1B", language, small | {"num_attention_heads": 1}
    )
    with started("small", tilewire_command(model, "--load-format=dummy"), folder) as engine:
        gateway = next(p for p in engine.processes() if "gateway" in p.cmdline())

        def cost(size: Size, tokens: int) -> float:
            asked, before = questions(64, size, tokens), sum(gateway.cpu_times()[:2])
            engine.ask(asked, 32, fresh=False)
            return (sum(gateway.cpu_times()[:2]) - before) / len(asked)

        plain, large, long = cost((640, 480), 1), cost((4000, 3000), 1), cost((640, 480), 257)
    print(
        f"A gateway takes {1e3 * plain:.1f} ms for a request, {1e3 * (large - plain) / 11.7:.2f} "
        f"ms for each megapixel more, and {1e6 * (long - plain) / 256:.0f} us for each token."
    )
    tiling = describe(model).tiling
    for size in (1024, 768), (4000, 3000):
        plan, data = tiling.plan(size, 12), questions(1, size)[0].image or b""
        cut = partial(cut_tiles, data, tiling, 12, plan.grid)
        seconds = median_seconds(cut, 5, time.process_time)  # of all its threads
        megapixels = (size[0] * size[1] + plan.tiles * tiling.tile_size**2) / 1e6
        print(
            f"Cutting a {size} JPEG takes {1e3 * seconds / megapixels:.1f} ms for each megapixel."
        )


if __name__ == "__main__":
    with scratch_folder() as scratch:
        predictions(scratch)
        constants(scratch)
