"""A program: CAPABILITY. Compiles all that real models launch for that chip, with no GPU.

The real model code runs on meta tensors, which have shapes and no values, so it also fails on any
read that would make the host wait or break a graph's capture. It prints a line of JSON a kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.real_shapes import MODELS, SHARED_BYTES, write_config
from tilewire.model.opening import open_model
from tilewire.sharding import plan_shards
from tilewire_decoder.capacity import Capacity
from tilewire_decoder.model import LanguageModel
from tilewire_encoder.tower import VisionTower
from tilewire_kernels.cuda.kernels import Chip, TritonKernels
from tilewire_kernels.paging import PagedBatch

META = torch.device("meta")
# float16 differs from bfloat16 only in a type, so one model of each head size and tower has it.
CASES = [
    *((name, 1, torch.bfloat16) for name in MODELS),
    ("InternVL3-8B", 8, torch.bfloat16),
    ("InternVL3-78B", 8, torch.bfloat16),
    *((name, 1, torch.float16) for name in ("InternVL3-1B", "InternVL2-4B", "InternVL3-38B")),
    ("InternVL3-8B", 1, torch.float32),
]
LATER_STEPS = [
    [(0, 1, [0])],
    [(4, 5, [0])] * 3,
    [(0, 17, [0])],
    [(99, 100, [0] * 16), (0, 3400, [0] * 107), (7, 8, [0])],
    [(3399, 3400, [0] * 107)] * 64,
]


class Shapes:
    """In place of `Weights`."""

    def __init__(self, sources):
        self._sources = sources

    def __contains__(self, name):
        return name in self._sources

    def __call__(self, name, rows=None, columns=None):
        source = self._sources[name]
        shape = list(source.shape)
        if source.rows is not None:
            shape[0] = sum(map(len, source.rows))
        for axis, part in enumerate([rows, columns]):
            if part is not None:
                shape[axis] = len(part)
        return torch.empty(shape, device=META)

    def optional(self, name):
        return self(name) if name in self else None

    def stacked(self, parts, suffix=""):
        return torch.cat([self(name + suffix, rows) for name, rows in parts.items()])


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _device: 0,
            get_current_target=lambda: target,
        )
    )
    run, compiled = triton.JITFunction.run, {}

    def only_compile(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    return compiled


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(capability):
    compiled = compile_instead_of_launching(capability)
    for name, ranks, dtype in CASES:
        kernels = TritonKernels(dtype, META, Chip(132, SHARED_BYTES[capability]))
        with tempfile.TemporaryDirectory() as folder:
            shallow = {"num_hidden_layers": 2}
            model = open_model(str(write_config(Path(folder), name, shallow, shallow)), "dummy")
        sources, spec = model.checkpoint.sources, model.description.language
        shards = plan_shards(spec, ranks)
        group = SimpleNamespace(rank=0, size=ranks, sum=lambda x: x)
        language = LanguageModel(spec, shards, Shapes(sources["language"]), kernels, group, 8192)
        caches = [kernels.kv_cache(600_000, len(shards[0].kv_heads), spec.head_dim)] * 2
        tower = VisionTower(model.description, Shapes(sources["vision"]), kernels)

        warm_up = [Capacity(8192, 8192, 256, 0).heaviest_step()]
        for late, steps, tiles in (False, warm_up, [16]), (True, LATER_STEPS, [1, 13]):
            before = set(compiled)
            for runs in steps:
                batch = PagedBatch.of(runs, kernels.transfers)
                language(language.embed(batch.slots), caches, batch)
            for count in tiles:
                tower(torch.empty(count, 448, 448, 3, dtype=torch.uint8, device=META))
            for key in compiled.keys() - before:
                kernel = compiled[key]
                report = {
                    "kernel": kernel.name,
                    "model": f"{name} at TP {ranks}",
                    "dtype": str(dtype),
                    "after_warm_up": late,
                    "shared_bytes": kernel.metadata.shared,
                    "spilled_bytes": spilled_bytes(kernel),
                    "matrix_units": "mma" in kernel.asm["ptx"],
                }
                print(json.dumps(report), flush=True)
        compiled.clear()  # or one model's warm-up could stand in for another's


if __name__ == "__main__":
    with torch.inference_mode():
        main(int(sys.argv[1]))
