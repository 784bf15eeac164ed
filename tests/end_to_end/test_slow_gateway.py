"""A gateway that falls behind its decoder catches up on fewer, fuller messages."""

import fcntl

import pytest

from tests.support.chats import CAT, ask
from tests.support.faults.sitecustomize import GATE
from tests.support.fleet import wait_for_replicas
from tests.support.processes import FAULTY, serve, text_and_tokens, tokens, wait_until

LENGTH = 320


@pytest.mark.parametrize(("logprobs", "merged"), [(None, 32), (20, 3)])
def test_tokens_that_a_gateway_has_no_time_for_are_merged_and_none_is_lost(
    tiny, tmp_path, logprobs, merged
):
    gate = tmp_path / "gate"
    options = {"max_dynamic_patch": 1, "max_tokens": LENGTH, "logprobs": logprobs}
    with serve(tiny, "--stall-timeout=3600", env=FAULTY | {GATE: str(gate)}) as service:
        wait_for_replicas(service.url, 1, 1)
        (gateway,) = (p for p in service.process.descendants() if "gateway" in p.cmdline())
        with gate.open("w") as closed:
            fcntl.flock(closed, fcntl.LOCK_EX)
            stream = service.stream(ask(CAT), **options)
            wait_until(gate.read_bytes, "a tile in the tower")
            gateway.suspend()
        try:
            wait_until(lambda: not service.state("decoder").requests, "the whole answer")
        finally:
            gateway.resume()
        pieces, whole = list(stream), service.generate(ask(CAT), **options)

    assert text_and_tokens(pieces) == (whole.choices[0].text, tokens(whole))
    chosen = [at.chosen.token_id for piece in pieces for at in piece.choice.logprobs]
    assert chosen == (tokens(whole) if logprobs else [])
    assert len(pieces) < LENGTH / merged + 10  # those that fitted the window come singly
    assert max(len(piece.choice.token_ids) for piece in pieces) == merged
