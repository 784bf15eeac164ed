import asyncio

import pytest

from tilewire_gateway.interleaving import interleave


def test_the_others_wait_for_the_first_and_one_failure_closes_them_all():
    events = []

    async def stream(name, fails=False):
        events.append(f"{name} starts")
        try:
            await asyncio.sleep(0)
            yield name
            if fails:
                raise LookupError(name)
            await asyncio.Future()
        finally:
            events.append(f"{name} ends")

    async def run():
        with pytest.raises(LookupError, match="c"):
            await asyncio.wait_for(read(), 60)
        assert {"a ends", "b ends", "c ends"} <= set(events)

    async def read():
        async for item in interleave(stream("a"), stream("b"), stream("c", fails=True)):
            events.append(item)

    asyncio.run(run())
    assert events[:4] == ["a starts", "a", "b starts", "c starts"]
