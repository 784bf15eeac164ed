import os
import subprocess
import sys

# What a plain PyTorch image lacks, of all that Tilewire depends on.
ABSENT = "grpc_health grpc_reflection grpc_status llguidance opentelemetry pillow_heif openai"


def test_the_gpu_benchmark_runs_at_toy_sizes_on_a_plain_pytorch_image(tmp_path):
    for name in ABSENT.split():
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(__name__, name=__name__)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--rehearse"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "health and reflection are off" in result.stderr
    assert sum(line.endswith(("| met |", "| missed |")) for line in result.stdout.splitlines()) == 7
