import json
import re
import signal
import sys
from subprocess import PIPE

import psutil
import pytest
from click.testing import CliRunner

from benchmarks import compare
from benchmarks.against_peers import Contest
from benchmarks.engines import started as started_engine
from benchmarks.engines import tilewire_command
from tests.support.fleet import get
from tests.support.processes import DEADLINE, assert_all_end, started, wait_until
from tilewire.bench.trace import BenchError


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


@pytest.mark.real_weights
def test_ctrl_c_prints_the_rounds_that_were_played(tmp_path):
    flags = "--row=streams", "--rounds=1000", "--peer=broken=false {port}", f"--logs={tmp_path}"
    program = ["env", "--default-signal=INT", sys.executable, "-m", "benchmarks.compare"]
    with started(*flags, program=program, stdout=PIPE, text=True) as comparison:
        comparison.logged("round 2 of")
        comparison.popen.send_signal(signal.SIGINT)
        table, _ = comparison.popen.communicate(timeout=DEADLINE)
    assert re.search(r"\| Tokens/s, 16 streams +\| \d", table)


@pytest.mark.real_weights
def test_a_terminated_row_leaves_no_scratch_folder(tmp_path):
    program = [sys.executable, "-m", "benchmarks.compare", f"--logs={tmp_path}"]
    with started("--row=start", "--rounds=1000", program=program) as comparison:
        wait_until(lambda: list(tmp_path.glob("*/start.log")), "the first start")
        comparison.popen.terminate()
        comparison.popen.wait(DEADLINE)
    assert list(tmp_path.iterdir()) == []


def test_why_a_server_did_not_start_is_shown_since_its_log_may_be_scratch(tmp_path, capsys):
    command = tilewire_command(tmp_path, "--no-such-flag")
    with pytest.raises(BenchError, match="status 2"), started_engine("bad", command, tmp_path):
        pass
    assert "--no-such-flag" in capsys.readouterr().err


TERMINATED_IN_A_FINALIZER = """
import pathlib, signal, sys, weakref
from benchmarks.engines import started

with started("tiny", sys.argv[1], pathlib.Path(sys.argv[2])) as peer:
    peer.freeze()
    print("frozen", file=sys.stderr)
    input()
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
"""


def test_sigterm_ends_a_benchmark_and_its_engine_even_if_it_lands_in_a_finalizer(tiny, tmp_path):
    program = [sys.executable, "-c", TERMINATED_IN_A_FINALIZER]
    with started(tilewire_command(tiny), tmp_path, program=program, stdin=PIPE) as benchmark:
        benchmark.logged("frozen")
        engine = benchmark.descendants()
        benchmark.popen.communicate(b"\n", DEADLINE)
        assert benchmark.popen.returncode == -signal.SIGTERM
        assert_all_end(engine)


TERMINATED_IN_THE_START = """
import pathlib, signal, subprocess, sys
from benchmarks.engines import started

class Popen(subprocess.Popen):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        print("forked", file=sys.stderr)
        input()
        signal.raise_signal(signal.SIGTERM)

subprocess.Popen = Popen
with started("slow", "sleep 600", pathlib.Path(sys.argv[1])):
    pass
"""


def test_sigterm_ends_an_engine_that_has_only_just_been_forked(tmp_path):
    program = [sys.executable, "-c", TERMINATED_IN_THE_START]
    with started(tmp_path, program=program, stdin=PIPE) as benchmark:
        benchmark.logged("forked")
        (engine,) = benchmark.descendants()
        benchmark.popen.communicate(b"\n", DEADLINE)
        assert benchmark.popen.returncode == -signal.SIGTERM
        assert_all_end([engine])


def test_nothing_is_timed_before_a_late_encoder_is_ready(tiny, tmp_path):
    late = 'import sys, time; time.sleep(10 * ("encoder" in sys.orig_argv))'
    (tmp_path / "sitecustomize.py").write_text(late)
    with started_engine("tiny", tilewire_command(tiny), tmp_path, PYTHONPATH=str(tmp_path)) as ours:
        assert json.loads(get(f"{ours.url}/status"))["image_problem"] is None


def test_the_frozen_workers_of_a_peer_that_died_are_ended(tiny, tmp_path):
    with started_engine("tiny", tilewire_command(tiny), tmp_path) as peer:
        peer.freeze()
        family = peer.processes()
        peer.process.kill()
        peer.process.wait(DEADLINE)
    assert len(family) > 1
    assert_all_end(family)


def test_an_engine_that_died_between_its_turns_is_named_in_that_round(tiny, tmp_path, capsys):
    with started_engine("tiny", tilewire_command(tiny), tmp_path) as peer:
        peer.freeze()
        peer.process.kill()
        peer.process.wait(DEADLINE)
        Contest([peer], ["streams"]).play_round(None)
    assert "tiny, streams: it ended with status -9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peers", "message"),
    [
        (["a=one {port}", "a=other {port}"], "two peers are called 'a'"),
        (['a=one "x {port}'], "No closing quotation"),
        (["a=HTTP://127.0.0.1:1/it's"] * 2, "two peers are called 'a'"),
    ],
)
def test_peers_that_cannot_be_told_apart_or_read_are_refused(peers, message):
    result = CliRunner().invoke(compare.main, [f"--peer={peer}" for peer in peers])
    assert (result.exit_code, message in result.output) == (2, True)


def test_a_peer_that_ends_at_once_is_reported_with_its_log(tmp_path):
    with (
        pytest.raises(BenchError, match=f"status 1; see {tmp_path}/broken.log"),
        started_engine("broken", "false {port}", tmp_path),
    ):
        pass
