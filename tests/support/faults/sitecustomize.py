"""On PYTHONPATH, this gives real workers the bugs that a fleet must survive."""

import fcntl
import os
import signal
import sys
import time
from pathlib import Path

FATAL, SLOW, STUCK = 66601, 66602, 66603  # values of top_k, which change no token
FATAL_IMAGE = b"fatal"  # at a file's end
GATE = "TOWER_GATE"  # names a file: a tile adds a byte to it, and waits while it is locked


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


if "--as-rank" in sys.orig_argv:
    from tilewire_decoder.runner import Runner

    def forward(self, step, usual=Runner.forward):
        requests = {chunk.request.sampling.top_k: chunk.request for chunk in step}
        if FATAL in requests and requests[FATAL].generated > 3:
            _die()
        if STUCK in requests and not requests[STUCK].probation and requests[STUCK].generated == 3:
            time.sleep(3600)
        time.sleep(0.01 * (SLOW in requests))
        return usual(self, step)

    Runner.forward = forward
elif "encoder" in sys.orig_argv:
    from tilewire_encoder import cutting

    def cut_tiles(data, *arguments, usual=cutting.cut_tiles):
        return _die() if data.endswith(FATAL_IMAGE) else usual(data, *arguments)

    cutting.cut_tiles = cut_tiles

if GATE in os.environ and "encoder" in sys.orig_argv:
    from tilewire_encoder import runner

    def launch(self, tiles, usual=runner.Runner.launch):
        with Path(os.environ[GATE]).open("ab", buffering=0) as gate:
            gate.write(bytes(len(tiles)))
            fcntl.flock(gate, fcntl.LOCK_SH)
        return usual(self, tiles)

    runner.Runner.launch = launch
