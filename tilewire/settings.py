"""What each tier is started with. cli/flags.py has the defaults and the meanings."""

from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

CPU_KV_BYTES = 768 << 20  # the default of --kv-cache-memory-bytes on a CPU


@dataclass(frozen=True)
class TierSettings:
    model: str
    host: str
    grpc_port: int
    metrics_port: int | None
    load_format: str
    lora: Path | None
    stall_timeout: float
    drain_timeout: float
    tier_certfile: Path | None
    tier_keyfile: Path | None
    tier_ca_certs: Path | None
    otlp_traces_endpoint: str | None


@dataclass(frozen=True)
class WorkerSettings(TierSettings):
    grpc_socket: Path | None  # in place of host and port
    dtype: str
    quantization: str | None
    device: str
    device_ids: tuple[int, ...] | None
    attention_backend: str
    disable_kernel: tuple[str, ...]
    step_timeout: float


@dataclass(frozen=True)
class EncoderSettings(WorkerSettings):
    max_batch_tiles: int | None
    encoder_cache_bytes: int | None
    max_queued_tiles: int | None
    max_staged_bytes: int
    staged_image_timeout: float
    max_decoding_bytes: int


@dataclass(frozen=True)
class DecoderSettings(WorkerSettings):
    encoder: tuple[str, ...]
    max_model_len: int | None
    max_num_batched_tokens: int | None
    max_num_seqs: int
    performance_mode: str
    max_queued_tokens: int | None
    max_queued_requests: int
    kv_cache_memory_bytes: int | None
    gpu_memory_utilization: float
    enforce_eager: bool
    embedding_buffer_bytes: int | None
    tensor_parallel_size: int
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int


@dataclass(frozen=True)
class RankPlace:
    """What a decoder's watchdog tells each of its ranks."""

    rank: int
    local_rank: int
    meeting: str  # torch.distributed's init_method
    progress: Path


@dataclass(frozen=True)
class GatewaySettings(TierSettings):
    port: int
    encoder: tuple[str, ...]
    decoder: tuple[str, ...]
    served_model_name: str | None
    max_dynamic_patch: int | None
    api_key: tuple[str, ...] = field(repr=False)
    api_key_file: Path | None
    ssl_certfile: Path | None
    ssl_keyfile: Path | None
    disable_log_requests: bool
    request_timeout: float
    failover_timeout: float
    max_inflight_bytes: int
    max_request_bytes: int
    max_image_pixels: int
    limit_mm_per_prompt: int  # images
    max_decoded_bytes: int
    media_fetch_timeout: float
    allowed_media_domains: tuple[str, ...]
    allowed_media_networks: tuple[IPv4Network | IPv6Network, ...]
    allowed_local_media_path: Path | None
