import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import chaos

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
UNSHARE += ["--pid", "--kill-child", "--mount-proc"]  # so that a timeout ends every tier


def test_every_answer_is_as_undisturbed_through_every_kind_of_fault(internvl):
    _, faults, failovers = chaos(internvl.original, rounds=5, burst=60)
    assert (len(faults), bool(failovers["encoder"]), bool(failovers["decoder"])) == (8, True, True)


def test_replicas_follow_dns_and_a_partition_loses_no_request(internvl):
    has_tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    if not has_tools or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("it needs iproute2, and the right to make namespaces")
    command = [*UNSHARE, sys.executable, "-m", "tests.partition", internvl.original]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=280).returncode == 0
