"""The `tilewire` command."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import click

from tilewire.cli.batch import batch_command
from tilewire.cli.bench import bench
from tilewire.cli.check import check as check_model
from tilewire.cli.flag_types import Text
from tilewire.cli.flags import LOG_FLAGS, TRUST_REMOTE_CODE, flag, flag_names
from tilewire.cli.plan import plan
from tilewire.cli.process import INTERRUPTED, run_process
from tilewire.cli.status import status
from tilewire.cli.supervisor import supervise
from tilewire.cli.tiers import REPORT_ADDRESSES, SUPERVISED, TIERS
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings

_SET_BY_THE_SUPERVISOR = {
    "encoder",
    "decoder",
    "grpc_socket",
    "device_ids",
    "nnodes",
    "node_rank",
    "master_addr",
    "master_port",
    # Its tiers meet on sockets in a private folder.
    "tier_certfile",
    "tier_keyfile",
    "tier_ca_certs",
}
_FOR_OTHER_CLIENTS = {
    "ssl_certfile",
    "ssl_keyfile",
    "api_key_file",
    "disable_log_requests",
    "drain_timeout",
}
_SERVE_FLAGS = [
    name
    for name in [
        "encoders",
        "decoders",
        "encoder_devices",
        "decoder_devices",
        *flag_names(GatewaySettings, EncoderSettings, DecoderSettings),
    ]
    if name not in _SET_BY_THE_SUPERVISOR
]
_RUN_FLAGS = [
    "image",
    "max_tokens",
    "max_dynamic_patch",
    "dtype",
    "quantization",
    "device",
    "attention_backend",
    "disable_kernel",
    "gpu_memory_utilization",
    "enforce_eager",
    "max_model_len",
    "tensor_parallel_size",
    "step_timeout",
    "lora",
    "load_format",
]


@click.group(commands=TIERS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tilewire")
def main() -> None:
    """Serve vision-language models.

    MODEL is a folder, a hub name or NAME@REVISION. Every flag has a variable:
    TILEWIRE_MAX_MODEL_LEN sets --max-model-len.
    """


@main.command(params=[*map(flag, [*_RUN_FLAGS, "log_level"]), TRUST_REMOTE_CODE])
@click.argument("model")
@click.argument("prompt", type=Text())
def run(**values: Any) -> None:
    """Print one greedy answer to PROMPT."""
    from tilewire.cli import run as one_answer  # here, to keep the client out of the tiers

    answer = one_answer.run(**values)
    run_process("tilewire", answer, values["log_level"], status_if_stopped=INTERRUPTED)


@main.command(
    params=[
        *map(flag, [*_SERVE_FLAGS, *LOG_FLAGS]),
        TRUST_REMOTE_CODE,
        SUPERVISED,
        REPORT_ADDRESSES,
    ]
)
@click.argument("model")
def serve(model: str, report_addresses: bool, **values: Any) -> None:
    """Run all tiers on this machine, until Ctrl-C."""

    async def until_stopped(address: str) -> None:
        if report_addresses:
            print(json.dumps({"grpc": address}), flush=True)
        await asyncio.Future()

    serving = supervise(model, values, until_stopped, serves=True)
    run_process("tilewire", serving, values["log_level"], values["log_format"])


main.add_command(batch_command([name for name in _SERVE_FLAGS if name not in _FOR_OTHER_CLIENTS]))
main.add_command(status)
main.add_command(bench)
main.add_command(plan)


@main.command(params=[flag("lora"), TRUST_REMOTE_CODE])
@click.argument("model")
def check(model: str, lora: Path | None) -> None:
    """Say whether a checkpoint is whole and usable."""
    sys.exit(0 if check_model(model, lora) else 1)
