"""`tilewire encoder`, `decoder` and `gateway`: one tier in this process."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any

import click

from tilewire.cli.flags import flag, flag_names
from tilewire.cli.process import run_process
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings

_ORPHAN_GRACE_SECONDS = 5


def _share_the_cores() -> None:
    # Read when torch loads. OpenMP's threads spin for milliseconds after each job by default,
    # which takes cores from whichever tier has work. This much bridges the gaps inside a step.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


async def _encoder(values: dict[str, Any], _supervised: bool) -> None:
    _share_the_cores()
    from tilewire_encoder.server import serve

    await serve(EncoderSettings(**values))


async def _decoder(values: dict[str, Any], _supervised: bool) -> None:
    _share_the_cores()
    from tilewire_decoder.server import serve

    await serve(DecoderSettings(**values))


async def _gateway(values: dict[str, Any], supervised: bool) -> None:
    # transformers imports torch wherever it finds it, at a cost of seconds and 250 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tilewire_gateway.server import serve

    def on_ready(http: str, grpc: str) -> None:
        if supervised:
            print(json.dumps({"http": http, "grpc": grpc}), flush=True)

    await serve(GatewaySettings(**values), on_ready)


def _end_with_the_supervisor() -> None:
    """It holds the other end of stdin, which closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def _tier(
    name: str,
    settings: type,
    serve: Callable[[dict[str, Any], bool], Coroutine[Any, Any, None]],
    text: str,
    overrides: dict[str, dict[str, Any]],
) -> click.Command:
    def main(log_level: str, supervised: bool, **values: Any) -> None:
        if supervised:
            threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
        run_process(name, serve(values, supervised), log_level)

    flags = [flag(key, **overrides.get(key, {})) for key in [*flag_names(settings), "log_level"]]
    supervised = click.Option(["--supervised"], is_flag=True, hidden=True)
    params = [click.Argument(["model"]), *flags, supervised]
    return click.Command(name, callback=main, params=params, help=text)


TIERS = [
    _tier("encoder", EncoderSettings, _encoder, "Run one encoder: image tiles to embeddings.", {}),
    _tier("decoder", DecoderSettings, _decoder, "Run one decoder: prompts to tokens.", {}),
    _tier(
        "gateway",
        GatewaySettings,
        _gateway,
        "Run one gateway: the HTTP and gRPC APIs.",
        {"decoder": {"required": True}},
    ),
]
