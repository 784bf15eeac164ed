"""`tilewire batch`: its options, and where its server comes from."""

import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tilewire.cli.flag_types import INPUT_FILE, Number, OutputFile, Text
from tilewire.cli.flags import TRUST_REMOTE_CODE, flag, option
from tilewire.cli.process import INTERRUPTED, SOME_FAILED, run_process
from tilewire.cli.supervisor import supervise
from tilewire.errors import StartupError, stopping_the_start

_PRIVATE = {"host": "127.0.0.1", "port": 0, "grpc_port": 0}
_SHARED_FLAGS = ["max_tokens", "max_dynamic_patch", "log_level"]
_OWN_DEFAULTS = {"performance_mode": {"default": "throughput"}}  # nobody watches these tokens come


_OPTIONS = [
    option("output", "The JSONL file to write or resume.", type=OutputFile(), required=True),
    option("model", "Start the tiers for this model.", metavar="MODEL"),
    option("server", "Use the server at this gRPC address.", metavar="HOST:PORT"),
    option("tls", "Reach --server over TLS, trusting the system's roots.", is_flag=True),
    option("tls-ca-file", "The same, trusting this CA file.", type=INPUT_FILE),
    option(
        "prompt",
        "For inputs that have none of their own.",
        type=Text(),
        default="Describe this image.",
    ),
    option("temperature", "0 is greedy.", type=Number(0), default=0.0),
    option("json-schema", "A JSON Schema that each answer must fit.", type=INPUT_FILE),
    option("concurrency", "The most requests at once.", type=click.IntRange(1), default=512),
    option(
        "server-timeout",
        "Seconds to wait for a server that has gone away.",
        type=Number(0, 86400),
        default=120,
    ),
]


def batch_command(serve_flags: Sequence[str]) -> click.Command:
    engine_flags = [name for name in serve_flags if name not in [*_PRIVATE, *_SHARED_FLAGS]]
    flags = [flag(name, **_OWN_DEFAULTS.get(name, {})) for name in [*_SHARED_FLAGS, *engine_flags]]
    source = click.Argument(
        ["source"], type=click.Path(exists=True, path_type=Path), metavar="INPUT"
    )
    return click.Command(
        "batch",
        callback=partial(_batch, engine_flags),
        params=[source, *_OPTIONS, *flags, TRUST_REMOTE_CODE],
        help="Answer every image in a folder, or row in a manifest.\n\n"
        "INPUT is a folder, or a CSV or JSONL file with the columns id, image and prompt. "
        "The same command resumes a job that was stopped.",
    )


def _batch(engine_flags: list[str], /, source: Path, output: Path, **values: Any) -> None:
    # Here, since every tier's process loads this module.
    from tilewire.batch.job import Job
    from tilewire.client import AsyncClient, Error, Options

    model, server = _model_or_server(engine_flags, values)
    options = Options(
        temperature=values["temperature"],
        max_tokens=values["max_tokens"],
        max_dynamic_patch=values["max_dynamic_patch"],
        json_schema=values["json_schema"] and _read_schema(values["json_schema"]),
    )
    name = (values["served_model_name"] or model) if model else None
    try:
        job = Job(source, output, values["prompt"], options, name)
    except StartupError as error:
        sys.exit(f"tilewire: error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)

    async def run(address: str) -> None:
        key = next(iter(values.get("api_key") or ()), None)
        tls = bool(server) and (values["tls_ca_file"] or values["tls"])
        with stopping_the_start(Error):
            client = AsyncClient(address, api_key=key, tls=tls)
        await job.run(client, values["concurrency"], values["server_timeout"])

    async def main() -> None:
        await (supervise(model, values | _PRIVATE, run) if model else run(server))
        if job.has_failures:
            os._exit(SOME_FAILED)

    run_process("tilewire", main(), values["log_level"], status_if_stopped=INTERRUPTED)


def _model_or_server(engine_flags: list[str], values: dict[str, Any]) -> tuple[str, str]:
    """One of the two is empty. A flag that was typed wins over the other's variable."""
    context = click.get_current_context()
    typed = {n for n in values if context.get_parameter_source(n) == ParameterSource.COMMANDLINE}
    model, server = values.pop("model") or "", values.pop("server") or ""
    if len(typed & {"model", "server"}) == 1:
        model, server = (model, "") if "model" in typed else ("", server)
    if bool(model) == bool(server):
        raise click.UsageError("give either --model MODEL or --server ADDRESS")
    if model and typed & {"tls", "tls_ca_file"}:
        raise click.UsageError("--tls and --tls-ca-file are for --server; leave them out")
    if server and (unused := [name for name in engine_flags if name in typed - {"api_key"}]):
        raise click.UsageError(
            f"--{unused[0].replace('_', '-')} is for the tiers that --model starts; "
            "with --server, give it to that server"
        )
    return model, server


def _read_schema(path: Path) -> str:
    """In one spelling, so that reformatting the file does not make it another job."""
    try:
        schema = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise click.BadParameter(
            f"{path} cannot be read as JSON in UTF-8 ({error})", param_hint="--json-schema"
        ) from error
    return json.dumps(schema)
