import subprocess
import sys
from pathlib import Path

from tests.chaos import chaos
from tests.support.machines import require_namespaces

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
UNSHARE += ["--pid", "--kill-child", "--mount-proc"]  # so that a timeout ends every tier


def test_every_answer_is_as_undisturbed_through_every_kind_of_fault(internvl):
    _, faults, failovers = chaos(internvl.original, rounds=5, burst=60)
    assert (len(faults), bool(failovers["encoder"]), bool(failovers["decoder"])) == (8, True, True)


def test_replicas_follow_dns_and_a_partition_loses_no_request(internvl):
    require_namespaces(UNSHARE)
    command = [*UNSHARE, sys.executable, "-m", "tests.partition", internvl.original]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=280).returncode == 0
