import sys

import psutil
import pytest

from benchmarks.engines import started as started_engine
from benchmarks.engines import tilewire_command
from tests.support.processes import DEADLINE, assert_all_end, started


@pytest.mark.real_weights
def test_a_terminated_comparison_leaves_no_engine_behind_not_even_a_frozen_one(tiny, tmp_path):
    flags = "--row=streams", "--rounds=1000", f"--peer=tiny={tilewire_command(tiny)}"
    program = [sys.executable, "-m", "benchmarks.compare", f"--logs={tmp_path}"]
    with started(*flags, program=program) as comparison:
        comparison.logged("round 1 of")
        engines = comparison.descendants()
        assert any(process.status() == psutil.STATUS_STOPPED for process in engines)
        comparison.popen.terminate()
        comparison.popen.wait(DEADLINE)
        assert_all_end(engines)


def test_the_frozen_workers_of_a_peer_that_died_are_ended(tiny, tmp_path):
    with started_engine("tiny", tilewire_command(tiny), tmp_path) as peer:
        peer.freeze()
        family = peer.processes()
        peer.process.kill()
        peer.process.wait(DEADLINE)
    assert len(family) > 1
    assert_all_end(family)
