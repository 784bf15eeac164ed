"""Asks the server about one input, and decides whose fault a failure is."""

import asyncio
import random
import time
from pathlib import Path

from tilewire.batch.inputs import Input
from tilewire.batch.window import Window
from tilewire.client import Answer, AsyncClient, Error, ModelInfo, Options
from tilewire.client.connection import DEFAULT_TIMEOUT
from tilewire.client.errors import detached, invalid
from tilewire.errors import StartupError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_INFO_SECONDS = 30
_TRIES = 3
_RESUME = "run the same command to resume"


class Asker:
    def __init__(
        self,
        client: AsyncClient,
        info: ModelInfo,
        options: Options,
        window: Window,
        server_timeout: float,
    ) -> None:
        self._client, self._info, self._window = client, info, window
        self._server_timeout = server_timeout
        self._options = options | Options(model=info.model)
        self._answered_at = time.monotonic()
        self._accepted_at = self._answered_at  # when the newest request to be answered was sent
        self._was_away = False

    async def ask(self, one: Input, folder: Path) -> Answer | Error:
        """Returns an error that is this input's own. One that is the server's stops the job."""
        if one.problem:
            return invalid(one.problem[1], one.problem[0])
        pause, strikes = _FIRST_PAUSE, 0
        first_failure = last_failure = None
        while True:
            sent_at = time.monotonic()
            try:
                await self._check_model()
                answer = await self._client.generate(
                    one.prompt, one.sources(folder), **self._options
                )
            except Error as caught:
                error = detached(caught)
            else:
                self._answered_at = time.monotonic()
                self._accepted_at = max(self._accepted_at, sent_at)
                self._window.answered(self._answered_at - sent_at)
                return answer

            now = time.monotonic()
            first_failure = first_failure or now
            silence = now - max(first_failure, self._answered_at)
            match error.reason:
                case "UNAVAILABLE":
                    self._was_away = True
                    _give_up_if(silence > self._server_timeout, silence, error)
                    # It may be the cause if others, sent since it last failed, were answered.
                    # Earlier ones show nothing: a server that is stopping still finishes them.
                    strikes += last_failure is not None and self._accepted_at > last_failure
                case "FETCH_FAILED":
                    strikes += 1
                case "MODEL_NOT_FOUND" | "UNAUTHENTICATED" | "PERMISSION_DENIED":
                    raise StartupError(f"{error}. Once that is mended, {_RESUME}")
                case _ if is_passing(error):
                    self._window.refused(sent_at, now)
                    longest = max(self._server_timeout, DEFAULT_TIMEOUT)
                    _give_up_if(silence > longest, silence, error)
                case _:
                    return error
            if strikes == _TRIES:
                return error
            last_failure = now
            asked = min(error.retry_after or 0, DEFAULT_TIMEOUT)
            await asyncio.sleep(asked + pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _check_model(self) -> None:
        """A server that comes back may have come back with another model."""
        if self._was_away:
            info = await self._client.model_info(timeout=_INFO_SECONDS)
            if any(
                getattr(info, name) != getattr(self._info, name)
                for name in ("model", "fingerprint", "max_dynamic_patch")
            ):
                raise StartupError(
                    f"the server came back as {info}, not {self._info}. Restore it, and {_RESUME}"
                )
            self._was_away = False


def is_passing(error: Error) -> bool:
    """Whether it tells of the server's state, and nothing of the request."""
    return error.reason in ("OVERLOADED", "UNAVAILABLE") or error.retry_after is not None


def _give_up_if(too_long: bool, silence: float, error: Error) -> None:
    if too_long:
        raise StartupError(
            f"nothing was answered for {silence:.0f} s: {error}. When it is back, {_RESUME}"
        )
