"""`tilewire encoder`, `decoder` and `gateway`: one tier in this process."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click

from tilewire.cli.flags import LOG_FLAGS, TRUST_REMOTE_CODE, flag, flag_names
from tilewire.cli.process import run_process
from tilewire.cli.watchdog import watch_group
from tilewire.serving.tracing import exporting_traces
from tilewire.settings import (
    DecoderSettings,
    EncoderSettings,
    GatewaySettings,
    RankPlace,
    TierSettings,
)

_ORPHAN_GRACE_SECONDS = 5


def _share_the_cores() -> None:
    # Read when torch loads. OpenMP's threads spin for milliseconds after each job by default,
    # which takes cores from whichever tier has work. This much bridges the gaps inside a step.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def keep_torch_out() -> None:
    """transformers imports torch wherever it finds it, at a cost of seconds and 250 MB."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def _run_tier(
    tier: str, name: str, settings: TierSettings, main: Awaitable[None], logs: dict[str, Any]
) -> None:
    async def traced() -> None:
        with exporting_traces(tier, settings.otlp_traces_endpoint):
            await main

    run_process(name, traced(), **logs)


def _take_log_flags(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values.pop(name) for name in LOG_FLAGS}


def _encoder(**values: Any) -> None:
    _share_the_cores()
    from tilewire_encoder.server import serve

    logs, settings = _take_log_flags(values), EncoderSettings(**values)
    _run_tier("encoder", "encoder", settings, serve(settings), logs)


def _decoder(as_rank: tuple[int, int, str, Path] | None, **values: Any) -> None:
    logs, settings = _take_log_flags(values), DecoderSettings(**values)
    if as_rank is None:
        run_process("decoder", watch_group(settings, logs), **logs)
    _share_the_cores()
    from tilewire_decoder.server import serve

    place = RankPlace(*as_rank)
    name = f"decoder rank {place.rank}" if settings.tensor_parallel_size > 1 else "decoder"
    _run_tier("decoder", name, settings, serve(settings, place), logs)


def _gateway(report_addresses: bool, **values: Any) -> None:
    keep_torch_out()
    from tilewire_gateway.server import serve

    def on_ready(http: str, grpc: str) -> None:
        if report_addresses:
            print(json.dumps({"http": http, "grpc": grpc}), flush=True)

    logs, settings = _take_log_flags(values), GatewaySettings(**values)
    _run_tier("gateway", "gateway", settings, serve(settings, on_ready), logs)


def _end_with_the_supervisor() -> None:
    """It holds the other end of stdin, which closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGHUP)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def _follow_the_supervisor(_context: object, _option: object, supervised: bool) -> None:
    if supervised:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # or, during imports, click says "Aborted!"
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup is meant for the supervisor alone
        threading.Thread(target=_end_with_the_supervisor, daemon=True).start()


def _tier(
    name: str, text: str, main: Callable[..., None], settings: type, *hidden: click.Option
) -> click.Command:
    flags = [flag(key, required=key == "decoder") for key in [*flag_names(settings), *LOG_FLAGS]]
    params = [click.Argument(["model"]), *flags, TRUST_REMOTE_CODE, SUPERVISED, *hidden]
    return click.Command(name, callback=main, params=params, help=text)


SUPERVISED = click.Option(
    ["--supervised"], is_flag=True, hidden=True, expose_value=False, callback=_follow_the_supervisor
)
_AS_RANK = click.Option(["--as-rank"], type=(int, int, str, Path), hidden=True)
REPORT_ADDRESSES = click.Option(["--report-addresses"], is_flag=True, hidden=True)
TIERS = [
    _tier("encoder", "Run one encoder: image tiles to embeddings.", _encoder, EncoderSettings),
    _tier("decoder", "Run one decoder: prompts to tokens.", _decoder, DecoderSettings, _AS_RANK),
    _tier(
        "gateway",
        "Run one gateway: the HTTP and gRPC APIs.",
        _gateway,
        GatewaySettings,
        REPORT_ADDRESSES,
    ),
]
