"""The cards as their data sheets give them, and what is assumed beyond that."""

from dataclasses import dataclass

GIB = 1 << 30

# Assumed shares of the data sheets' peaks.
FLOPS_REACHED, BANDWIDTH_REACHED = 0.5, 0.75
ALL_REDUCE_SECONDS = 15e-6  # beside its bytes
BETWEEN_NODES = 50e9  # bytes a second for each GPU: 400 Gbit/s of InfiniBand

MEMORY_UTILIZATION = 0.9
DECODER_RESERVE = 4 * GIB  # CUDA's context, a step's activations and the embedding buffer
ENCODER_RESERVE = 2 * GIB

# Core seconds, from benchmarks/planning.py.
GATEWAY_REQUEST, GATEWAY_MEGAPIXEL, GATEWAY_TOKEN = 11e-3, 1.5e-3, 280e-6
CUTTING_MEGAPIXEL = 25e-3  # of the file and of its tiles


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float
    flops: float  # dense bfloat16
    bandwidth: float
    link: float  # to another GPU of its node, one way


_PCIE = 25e9
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("L4", 22 * GIB, 121e12, 300e9, _PCIE),
        Gpu("L40S", 44 * GIB, 362e12, 864e9, _PCIE),
        Gpu("A100-40GB", 39 * GIB, 312e12, 1555e9, 300e9),
        Gpu("A100-80GB", 79 * GIB, 312e12, 2039e9, 300e9),
        Gpu("H100", 79 * GIB, 989e12, 3350e9, 450e9),
        Gpu("H200", 140 * GIB, 989e12, 4800e9, 450e9),
        Gpu("B200", 178 * GIB, 2250e12, 7700e9, 900e9),
    )
}
