"""`tilewire plan`: its options."""

import math
import re
import sys
from pathlib import Path
from typing import Any

import click

from tilewire.cli.flags import flag
from tilewire.errors import StartupError
from tilewire.planning.hardware import GPUS
from tilewire.planning.question import MEASURED_PROMPT, PlanError, Question
from tilewire.tiles import Size

_RATES = ("tiles_per_second", "prefill_tokens_per_second", "decode_tokens_per_second")


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("it must be a number", param, ctx)
        return number


def _size(text: str) -> Size:
    if not (
        match := re.fullmatch(r"([1-9]\d{0,4}) ?[x*\u00d7] ?([1-9]\d{0,4})", text.strip().lower())
    ):
        raise ValueError(f"{text!r} is not a size such as 1920x1080")
    return int(match[1]), int(match[2])


def _option(name: str, kind: Any, text: str, **settings: Any) -> click.Option:
    variable = f"TILEWIRE_{name.upper().replace('-', '_')}"
    return click.Option(
        [f"--{name}"], type=kind, help=text, envvar=[variable], show_default=True, **settings
    )


_POSITIVE, _COUNT = _Number(1e-3, 1e7), click.IntRange(1, 10**7)
_GPU = click.Choice([*GPUS, "cpu"], case_sensitive=False)
_OPTIONS = [
    _option("gpu", _GPU, "The decoders' card. cpu needs all three measured rates.", required=True),
    _option("encoder-gpu", _GPU, "The encoders' card. By default, the same."),
    _option("request-rate", _POSITIVE, "Requests a second.", required=True),
    _option("images", click.IntRange(0, 10**4), "In each request.", default=1),
    _option("image-size", _size, "In pixels.", default="1024x768", metavar="WxH"),
    flag("max_dynamic_patch"),
    _option("text-tokens", _COUNT, "A prompt's tokens beside the images'.", default=100),
    _option("output-tokens", _COUNT, "An answer's length.", default=256),
    _option("goal-first-token-ms", _POSITIVE, "The most for the mean time to the first token."),
    _option("goal-per-token-ms", _POSITIVE, "The most for the mean time between tokens."),
    _option("utilization", _Number(0.01, 0.99), "How busy a tier may be.", default=0.8),
    flag("tensor_parallel_size", default=None, help="By default, the size that needs fewest GPUs."),
    *map(flag, ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes")),
    _option("gpus-per-node", _COUNT, "A larger decoder spans nodes.", default=8),
    _option("network-gbps", _POSITIVE, "What one replica can send or receive.", default=10.0),
    _option("tiles-per-second", _POSITIVE, "Measured, of one encoder."),
    _option(
        "prefill-tokens-per-second",
        _POSITIVE,
        f"Measured, of one decoder at --tp, on prompts of {MEASURED_PROMPT:,} tokens.",
    ),
    _option(
        "decode-tokens-per-second", _POSITIVE, "Measured, of a lone answer to a short prompt there."
    ),
    _option("output-values", click.Path(dir_okay=False, path_type=Path), "A file for Helm values."),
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
