"""Every flag, defined once. A tier takes those that its settings class has fields for."""

import ipaddress
import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from tilewire.cli.flag_types import (
    INPUT_FILE,
    MAX_IMAGES,
    Addresses,
    Bytes,
    DeviceIds,
    Host,
    ImageLimit,
    Number,
    Several,
    api_keys,
    host_name,
    joined,
)
from tilewire.cli.logs import hide_progress_bars

# What --disable-kernel takes. The warm-up's comparisons in tilewire_kernels have the same names.
KERNELS = ("norm", "silu_gate", "patches", "rotary", "prefill", "decode", "tile_attention")

_COUNT, _PORT, _SIZE = click.IntRange(1), click.IntRange(0, 65535), Bytes()
_WAIT, _SECONDS = Number(0, 86400), Number(0, 86400, min_open=True)

# name: (type, default, help)
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "host": (Host(), "127.0.0.1", "The address to listen on."),
    "port": (_PORT, 8000, "The HTTP port; 0 picks a free one."),
    "grpc_port": (_PORT, 50051, "The gRPC port; 0 picks a free one."),
    "metrics_port": (_PORT, None, "A plain HTTP port for /metrics, /health and /live."),
    "grpc_socket": (Path, None, "A Unix socket to listen on, in place of a port."),
    "encoders": (click.IntRange(0), 1, "How many encoders to start."),
    "decoders": (_COUNT, 1, "How many decoders to start."),
    "encoder": (Addresses(), (), "An encoder's address, or dns:NAME:PORT. Repeatable."),
    "decoder": (Addresses(), (), "A decoder's address, or dns:NAME:PORT. Repeatable."),
    "served_model_name": (str, None, "The model's name in the APIs. By default, MODEL."),
    "max_dynamic_patch": (
        click.IntRange(1, 256),
        None,
        "The most tiles in an image's grid; 1 is the whole image as one tile. "
        "By default, the model's.",
    ),
    "api_key": (
        str,
        (),
        "A key that clients must send. Repeatable. The variable keeps it out of `ps`.",
    ),
    "api_key_file": (INPUT_FILE, None, "A file with such keys, one on each line."),
    "ssl_certfile": (INPUT_FILE, None, "A PEM certificate chain, for TLS on both APIs."),
    "ssl_keyfile": (INPUT_FILE, None, "Its private key, unless that is in the same file."),
    "tier_certfile": (
        INPUT_FILE,
        None,
        "A PEM certificate for the name tilewire, for TLS between tiers.",
    ),
    "tier_keyfile": (INPUT_FILE, None, "Its private key, unless that is in the same file."),
    "tier_ca_certs": (
        INPUT_FILE,
        None,
        "The authorities that other tiers' certificates must come from.",
    ),
    "otlp_traces_endpoint": (
        str,
        None,
        "Where to send traces over gRPC, such as http://otel:4317.",
    ),
    "disable_log_requests": (bool, False, "Log no line for each request."),
    "request_timeout": (_SECONDS, 1800, "Seconds a request may take."),
    "failover_timeout": (_WAIT, 60, "Seconds that requests wait for a tier with no ready replica."),
    "stall_timeout": (
        Number(1, 86400),
        30,
        "Seconds after which a silent replica, an unfinished step or a client that does not read "
        "counts as stalled.",
    ),
    "drain_timeout": (_WAIT, 120, "Seconds that work under way gets to finish after SIGTERM."),
    "max_inflight_bytes": (_SIZE, "1GiB", "The size of all requests that a gateway holds at once."),
    "max_request_bytes": (
        Bytes(range(1024, (1 << 30) + 1)),
        "64MiB",
        "The largest request, with the images that it names by URL.",
    ),
    "max_image_pixels": (_COUNT, 128_000_000, "The most pixels in an image."),
    "limit_mm_per_prompt": (ImageLimit(), MAX_IMAGES, "The most images in a request."),
    "max_decoded_bytes": (
        _SIZE,
        "4GiB",
        "The most that a request's images may decode to, at 4 bytes a pixel.",
    ),
    "media_fetch_timeout": (
        Number(0, 3600, min_open=True),
        20,
        "Seconds that fetching a request's image URLs may take.",
    ),
    "allowed_media_domains": (
        Several("host,...", host_name, "example.com,img.example.com"),
        (),
        "The only hosts that images are fetched from. By default, any.",
    ),
    "allowed_media_networks": (
        Several("cidr,...", ipaddress.ip_network, "10.1.0.0/16,192.168.0.7"),
        (),
        "Private networks that images may be fetched from. By default, none.",
    ),
    "allowed_local_media_path": (
        click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
        None,
        "The folder that file URLs may read from. By default, none.",
    ),
    "dtype": (
        click.Choice(["auto", "float32", "bfloat16", "float16", "int16"]),
        "auto",
        "What to compute in. auto is the fastest of 16 bits or more for the device, which may "
        "differ between the vision tower and the language model. The log names it.",
    ),
    "quantization": (
        click.Choice(["int8"]),
        None,
        "Trade some accuracy for speed in the linear layers. Off unless given.",
    ),
    "device": (
        str,
        "auto",
        "A torch device type, such as cpu, cuda or npu. auto prefers an accelerator.",
    ),
    "device_ids": (
        DeviceIds(),
        None,
        "Which visible GPUs to use, one for each rank here. By default, the first.",
    ),
    "encoder_devices": (DeviceIds(), None, "The visible GPUs for encoders, taken in turn."),
    "decoder_devices": (DeviceIds(), None, "The visible GPUs for decoders' ranks, taken in turn."),
    "attention_backend": (
        click.Choice(["auto", "flash-attn", "triton", "reference"], case_sensitive=False),
        "auto",
        "On a GPU, auto is flash-attn where it is installed and fits, otherwise triton. "
        "On a CPU, it is the native kernels.",
    ),
    "disable_kernel": (
        click.Choice(KERNELS),
        (),
        "A GPU kernel to replace with plain torch. Repeat it for each.",
    ),
    "gpu_memory_utilization": (
        Number(0, 1, min_open=True),
        0.9,
        "The KV cache grows until this share of its GPU's memory is in use.",
    ),
    "enforce_eager": (bool, False, "Use no CUDA graphs."),
    "lora": (
        click.Path(exists=True, file_okay=False, path_type=Path),
        None,
        "A PEFT adapter's folder, merged into the weights at load.",
    ),
    "load_format": (
        click.Choice(["auto", "safetensors", "dummy"]),
        "auto",
        "dummy gives random weights from the config alone, for benchmarks.",
    ),
    "tensor_parallel_size": (_COUNT, 1, "How many ranks share a decoder's model."),
    "step_timeout": (Number(2), 120, "Seconds a step may take before its replica exits."),
    "nnodes": (_COUNT, 1, "How many machines a decoder's ranks are spread over."),
    "node_rank": (click.IntRange(0), 0, "Which of those machines this is. Number 0 serves."),
    "master_addr": (Host(), "127.0.0.1", "Where those machines meet: machine 0's address."),
    "master_port": (_PORT, 29500, "The port that they meet on."),
    "max_batch_tiles": (
        _COUNT,
        None,
        "The most tiles in one pass of the tower. Two passes run at once. By default 16 on a "
        "GPU, else a quarter of the cores.",
    ),
    "encoder_cache_bytes": (
        _SIZE,
        None,
        "Memory for finished tiles' embeddings. By default 2 GiB beside a GPU, else 256 MiB.",
    ),
    "max_queued_tiles": (
        _COUNT,
        None,
        "Tiles that may wait on an encoder. By default 4096 on a GPU, else 512.",
    ),
    "staged_image_timeout": (_SECONDS, 120, "Seconds an encoder keeps an image that nobody pulls."),
    "max_staged_bytes": (_SIZE, "512MiB", "Memory for image files that wait on an encoder."),
    "max_decoding_bytes": (
        _SIZE,
        "768MiB",
        "Pixels that an encoder decodes at once, at 4 bytes each. A larger image goes alone.",
    ),
    "max_model_len": (
        _COUNT,
        None,
        "The most tokens in prompt and answer. By default, the model's.",
    ),
    "max_num_batched_tokens": (
        _COUNT,
        None,
        "The most tokens in one step. By default 8192 on a GPU, else 512.",
    ),
    "max_num_seqs": (_COUNT, 256, "The most requests in one step."),
    "performance_mode": (
        click.Choice(["balanced", "throughput"]),
        "balanced",
        "Where the tiers share a CPU, throughput answers more images in the same time: while "
        "others' images are being encoded, an answer waits up to a second for each token.",
    ),
    "max_queued_tokens": (
        _COUNT,
        None,
        "Prompt tokens that may wait on a decoder. By default 1048576 on a GPU, else 131072.",
    ),
    "max_queued_requests": (_COUNT, 1024, "The most requests in a decoder, running ones included."),
    "kv_cache_memory_bytes": (
        _SIZE,
        None,
        "Memory for the KV cache. By default, what --gpu-memory-utilization leaves; on a CPU "
        "768 MiB, or one full context if that is more.",
    ),
    "embedding_buffer_bytes": (
        _SIZE,
        None,
        "Memory for embeddings that wait for prefill. By default 1 GiB on a GPU, else 128 MiB.",
    ),
    "log_level": (
        click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        "info",
        "How much to log on stderr.",
    ),
    "log_format": (click.Choice(["text", "json"]), "text", "json is one object on each line."),
    "image": (
        INPUT_FILE,
        (),
        "An image file, shown before the prompt. Repeat it for each.",
    ),
    "max_tokens": (_COUNT, None, "The longest answer. By default, what the context has room for."),
}
LOG_FLAGS = ["log_level", "log_format"]
_SHORT_NAMES = {
    "tensor_parallel_size": ["--tp", "-tp"],
    "limit_mm_per_prompt": ["--limit-mm-per-prompt.image"],
}
_CALLBACKS = {"log_format": hide_progress_bars, "api_key": api_keys}
_TORCHRUN_VARIABLES = {"master_addr": ["MASTER_ADDR"], "master_port": ["MASTER_PORT"]}
# vLLM needs it for InternVL, so people's commands have it. No checkpoint's code is ever run.
TRUST_REMOTE_CODE = click.Option(
    ["--trust-remote-code"], is_flag=True, expose_value=False, hidden=True
)


class _Flag(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # Kubernetes sets such a TILEWIRE_PORT in every pod beside a Service named tilewire.
        return None if self.type is _PORT and str(value).startswith("tcp://") else value

    def get_error_hint(self, ctx: click.Context | None) -> str:
        given = (f" (or {name})" for name in self.envvar or () if os.environ.get(name))
        return super().get_error_hint(ctx) + "".join(given)


def flag(name: str, **overrides: Any) -> click.Option:
    kind, default, text = _FLAGS[name]
    settings: dict[str, Any] = {
        "type": kind,
        "default": default,
        "multiple": default == (),
        "is_flag": kind is bool,
        "callback": joined if isinstance(kind, Several) else _CALLBACKS.get(name),
        "help": text,
        "envvar": [f"TILEWIRE_{name.upper()}", *_TORCHRUN_VARIABLES.get(name, [])],
        "show_default": True,
    }
    return _Flag([_spelling(name), *_SHORT_NAMES.get(name, [])], **settings | overrides)


def option(name: str, text: str, **settings: Any) -> click.Option:
    """A flag that only one command has, with its variable."""
    variable = f"TILEWIRE_{name.split('/')[0].upper().replace('-', '_')}"
    return _Flag([f"--{name}"], help=text, envvar=[variable], show_default=True, **settings)


def flag_names(*settings: type) -> list[str]:
    names = (field.name for kind in settings for field in fields(kind))
    return [name for name in dict.fromkeys(names) if name in _FLAGS]


def command_line(values: dict[str, Any], names: Iterable[str]) -> list[str]:
    """The flags that give those of `values` back."""
    arguments = []
    for name in names:
        value = values.get(name)
        if isinstance(value, tuple) and isinstance(_FLAGS[name][0], DeviceIds):
            value = ",".join(map(str, value))
        for one in value if isinstance(value, tuple) else [value]:
            if one is not None and one is not False:
                arguments.append(_spelling(name) if one is True else f"{_spelling(name)}={one}")
    return arguments


def _spelling(name: str) -> str:
    return f"--{name.replace('_', '-')}"
