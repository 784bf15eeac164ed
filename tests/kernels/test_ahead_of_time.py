import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.real_shapes import MODELS, SHARED_BYTES

KERNELS = {"_norm", "_silu_gate", "_rotate_and_store", "_prefill", "_decode", "_join_splits"}


def compile_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.ahead_of_time", str(capability)]
    output = subprocess.check_output(command, env=environment, text=True, timeout=290)
    return list(map(json.loads, output.splitlines()))


@pytest.fixture(scope="module")
def compiled():
    with ThreadPoolExecutor(len(SHARED_BYTES)) as pool:
        return dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_at_real_shapes_and_fits_the_chip(compiled, capability):
    reports = compiled[capability]
    for model in MODELS:
        case = f"{model} at TP 1", "torch.bfloat16"
        own = {r["kernel"] for r in reports if (r["model"], r["dtype"]) == case}
        assert own == {*KERNELS, "_patches"}
    assert [r for r in reports if r["shared_bytes"] > SHARED_BYTES[capability]] == []
    halves = [r for r in reports if r["dtype"] != "torch.float32"]
    assert [r for r in halves if r["spilled_bytes"] > 128] == []
    assert {r["kernel"] for r in halves if r["matrix_units"]} == {"_prefill", "_decode"}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_warm_up_leaves_nothing_to_compile_later(compiled, capability):
    assert [report for report in compiled[capability] if report["after_warm_up"]] == []
