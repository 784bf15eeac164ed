"""Peak memory of `tilewire batch` by the size of its job: python -m benchmarks.batch_memory"""

import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.stopping import scratch_folder, stopping
from tests.support.internvl import InternVl
from tests.support.processes import TILEWIRE, serve

SIZES = (1_000, 10_000)
FLAGS = ["--max-tokens=1", "--max-dynamic-patch=1"]
DEADLINE = 3600


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    for index in range(count):
        Image.new("RGB", (8, 8), tuple(index.to_bytes(3))).save(folder / f"{index}.png")


def peak_mib(command: list[str]) -> float:
    """Reads VmHWM, since a child's ru_maxrss starts from its parent's, and this one has torch."""
    peak, deadline = 0, time.monotonic() + DEADLINE
    with stopping(lambda: subprocess.Popen(command), subprocess.Popen.kill) as process:
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.kill()
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s+(\d+)", status):
                peak = int(found[1])
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"the job ended with status {process.returncode}")
    return peak / 1024


def main() -> None:
    with scratch_folder() as scratch:
        model = InternVl(scratch, heads=(14, 2))
        start = partial(serve, model.original)
        with stopping(start, lambda service: service.process.popen.terminate()) as service:
            for count in [*map(int, sys.argv[1:])] or SIZES:
                folder = scratch / f"images-{count}"
                write_images(folder, count)
                command = [*TILEWIRE, "batch", str(folder), f"--output={folder}.jsonl", *FLAGS]
                command.append(f"--server={service.address}")
                first, again = peak_mib(command), peak_mib(command)
                print(f"{count:,} images: {first:.1f} MiB, resumed {again:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
