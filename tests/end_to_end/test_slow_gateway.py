"""A gateway that falls behind its decoder catches up on fewer, fuller messages."""

import fcntl

from tests.support.chats import CAT, ask
from tests.support.faults.sitecustomize import GATE
from tests.support.fleet import wait_for_replicas
from tests.support.processes import FAULTY, serve, text_and_tokens, tokens, wait_until

OPTIONS = {"max_dynamic_patch": 1, "max_tokens": 320}


def test_tokens_that_a_gateway_has_no_time_for_are_merged_and_none_is_lost(tiny, tmp_path):
    gate = tmp_path / "gate"
    with serve(tiny, "--stall-timeout=3600", env=FAULTY | {GATE: str(gate)}) as service:
        wait_for_replicas(service.url, 1, 1)
        (gateway,) = (p for p in service.process.descendants() if "gateway" in p.cmdline())
        with gate.open("w") as closed:
            fcntl.flock(closed, fcntl.LOCK_EX)
            stream = service.stream(ask(CAT), **OPTIONS)
            wait_until(gate.read_bytes, "a tile in the tower")
            gateway.suspend()
        try:
            wait_until(lambda: not service.state("decoder").requests, "the whole answer")
        finally:
            gateway.resume()
        pieces, whole = list(stream), service.generate(ask(CAT), **OPTIONS)

    assert text_and_tokens(pieces) == (whole.choices[0].text, tokens(whole))
    assert len(pieces) < 20
    assert max(len(piece.choice.token_ids) for piece in pieces) == 32
