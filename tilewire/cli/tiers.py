"""`tilewire encoder`, `decoder` and `gateway`: one tier in this process."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tilewire.cli.flags import TRUST_REMOTE_CODE, flag, flag_names
from tilewire.cli.process import run_process
from tilewire.cli.watchdog import watch_group
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings, RankPlace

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


def _encoder(log_level: str, **values: Any) -> None:
    _share_the_cores()
    from tilewire_encoder.server import serve

    run_process("encoder", serve(EncoderSettings(**values)), log_level)


def _decoder(log_level: str, as_rank: tuple[int, int, str, Path] | None, **values: Any) -> None:
    if as_rank is None:
        run_process("decoder", watch_group(values, log_level), log_level)
    _share_the_cores()
    from tilewire_decoder.server import serve

    place = RankPlace(*as_rank)
    name = f"decoder rank {place.rank}" if values["tensor_parallel_size"] > 1 else "decoder"
    run_process(name, serve(DecoderSettings(**values), place), log_level)


def _gateway(log_level: str, report_addresses: bool, **values: Any) -> None:
    keep_torch_out()
    from tilewire_gateway.server import serve

    def on_ready(http: str, grpc: str) -> None:
        if report_addresses:
            print(json.dumps({"http": http, "grpc": grpc}), flush=True)

    run_process("gateway", serve(GatewaySettings(**values), on_ready), log_level)


def _end_with_the_supervisor() -> None:
    """It holds the other end of stdin, which closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def _follow_the_supervisor(_context: object, _option: object, supervised: bool) -> None:
    if supervised:
        threading.Thread(target=_end_with_the_supervisor, daemon=True).start()


def _tier(
    name: str, text: str, main: Callable[..., None], settings: type, *hidden: click.Option
) -> click.Command:
    flags = [flag(key, required=key == "decoder") for key in [*flag_names(settings), "log_level"]]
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
