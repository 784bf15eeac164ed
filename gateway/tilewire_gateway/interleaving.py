"""Makes one stream of several."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

Item = TypeVar("Item")


async def interleave(
    first: AsyncGenerator[Item, None], *others: AsyncGenerator[Item, None]
) -> AsyncGenerator[Item, None]:
    """The others start once the first has yielded. One that fails closes them all."""
    queue: asyncio.Queue[Item | Exception | None] = asyncio.Queue(1 + len(others))

    async def pump(stream: AsyncGenerator[Item, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await queue.put(item)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    async with aclosing(first):
        async for item in first:
            yield item
            if others:
                break
        else:
            return
        pumps = [asyncio.create_task(pump(stream)) for stream in (first, *others)]
        try:
            for _ in pumps:
                while (arrived := await queue.get()) is not None:
                    if isinstance(arrived, Exception):
                        raise arrived
                    yield arrived
        finally:
            for task in pumps:
                task.cancel()
            await asyncio.wait(pumps)
