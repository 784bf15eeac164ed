"""`tilewire plan`: its options."""

import re
import sys
from pathlib import Path
from typing import Any

import click

from tilewire.cli.flag_types import Number, OutputFile
from tilewire.cli.flags import flag, option
from tilewire.errors import StartupError
from tilewire.planning.hardware import GPUS
from tilewire.planning.question import MEASURED_PROMPT, PlanError, Question
from tilewire.tiles import Size

_RATES = ("tiles_per_second", "prefill_tokens_per_second", "decode_tokens_per_second")


def _size(text: str) -> Size:
    if not (
        match := re.fullmatch(r"([1-9]\d{0,4}) ?[x*\u00d7] ?([1-9]\d{0,4})", text.strip().lower())
    ):
        raise ValueError(f"{text!r} is not a size such as 1920x1080")
    return int(match[1]), int(match[2])


_POSITIVE, _COUNT = Number(1e-3, 1e7), click.IntRange(1, 10**7)
_GPU = click.Choice([*GPUS, "cpu"], case_sensitive=False)
_OPTIONS = [
    option(
        "gpu", "The decoders' card. cpu needs all three measured rates.", type=_GPU, required=True
    ),
    option("encoder-gpu", "The encoders' card. By default, the same.", type=_GPU),
    option("request-rate", "Requests a second.", type=_POSITIVE, required=True),
    option("images", "In each request.", type=click.IntRange(0, 10**4), default=1),
    option("image-size", "In pixels.", type=_size, default="1024x768", metavar="WxH"),
    flag("max_dynamic_patch"),
    option("text-tokens", "A prompt's tokens beside the images'.", type=_COUNT, default=100),
    option("output-tokens", "An answer's length.", type=_COUNT, default=256),
    option("goal-first-token-ms", "The most for the mean time to the first token.", type=_POSITIVE),
    option("goal-per-token-ms", "The most for the mean time between tokens.", type=_POSITIVE),
    option("utilization", "How busy a tier may be.", type=Number(0.01, 0.99), default=0.8),
    flag("tensor_parallel_size", default=None, help="By default, the size that needs fewest GPUs."),
    *map(flag, ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes")),
    option("gpus-per-node", "A larger decoder spans nodes.", type=_COUNT, default=8),
    option("network-gbps", "What one replica can send or receive.", type=_POSITIVE, default=10.0),
    option("tiles-per-second", "Measured, of one encoder.", type=_POSITIVE),
    option(
        "prefill-tokens-per-second",
        f"Measured, of one decoder at --tp, on prompts of {MEASURED_PROMPT:,} tokens.",
        type=_POSITIVE,
    ),
    option(
        "decode-tokens-per-second",
        "Measured, of a lone answer to a short prompt there.",
        type=_POSITIVE,
    ),
    option("output-values", "A file for Helm values.", type=OutputFile()),
]


def _plan(model: str, output_values: Path | None, **values: Any) -> None:
    # Here, since every tier's process loads this module.
    from tilewire.cli.tiers import keep_torch_out

    keep_torch_out()
    from tilewire.model.catalog import describe
    from tilewire.model.files import locate
    from tilewire.planning.report import report
    from tilewire.planning.sizing import make_plan
    from tilewire.planning.values import helm_values

    gpu, encoder_gpu = GPUS.get(values["gpu"]), GPUS.get(values["encoder_gpu"] or values["gpu"])
    needed = _RATES if not gpu else _RATES[:1] if not encoder_gpu else ()
    if missing := [f"--{name.replace('_', '-')}" for name in needed if not values[name]]:
        raise click.UsageError(
            f"a CPU has no data sheet here; measure it, and give {', '.join(missing)}"
        )
    try:
        description = describe(locate(model, weights=False))
        values.update(gpu=gpu, encoder_gpu=encoder_gpu)
        plan = make_plan(Question(description, **values))
        click.echo(report(plan))
        if output_values:
            folder = Path(model).expanduser()
            name = f"/models/{folder.resolve().name}" if folder.is_dir() else model
            output_values.write_text(helm_values(plan, name), encoding="utf-8")
    except (StartupError, PlanError, OSError) as error:
        sys.exit(f"tilewire: error: {error}")


plan = click.Command(
    "plan",
    callback=_plan,
    params=[click.Argument(["model"]), *_OPTIONS],
    help="Estimate the GPUs and replicas that a workload needs. Reads only MODEL's config.",
)
