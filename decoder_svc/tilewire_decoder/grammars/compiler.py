"""Compiles each form once, away from the event loop and the model's thread."""

import asyncio
import errno
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from tilewire.sampling import Sampling
from tilewire_decoder.grammars import trial
from tilewire_decoder.grammars.grammar import Grammar, grammar_text, unusable

_COMPILES_AT_ONCE, _COMPILE_SECONDS = 8, 20
_KEPT_MATCHERS, _KEPT_TOKENIZERS = 64, 4

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Compiler:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_COMPILES_AT_ONCE, thread_name_prefix="grammar")
        self._trials = asyncio.Semaphore(_COMPILES_AT_ONCE)
        # Both oldest first.
        self._tokenizers: dict[bytes, LLTokenizer] = {}
        self._matchers: dict[tuple[bytes, bytes, bytes], asyncio.Task[LLMatcher]] = {}
        self._learning = asyncio.Lock()

    async def grammar(
        self,
        sampling: Sampling,
        salt: bytes,
        spellings_key: bytes,
        ask_for_spellings: Callable[[], Awaitable[Sequence[bytes]]],
    ) -> Grammar:
        """`salt` keeps one user's compiles from showing in the timing of another's."""
        form, run = sampling.structured_outputs, asyncio.get_running_loop().run_in_executor
        assert form is not None
        if (tokenizer := self._tokenizers.get(spellings_key)) is None:
            async with self._learning:
                tokenizer = self._tokenizers.get(spellings_key) or await run(
                    self._threads, trial.tokenizer_of, await ask_for_spellings()
                )
                _keep(self._tokenizers, spellings_key, tokenizer, _KEPT_TOKENIZERS)

        async def compiled() -> LLMatcher:
            text = await run(self._threads, grammar_text, form)
            async with self._trials:
                await _try_in_a_process(text)
                return await run(self._threads, trial.started_matcher, tokenizer, text)

        key = salt, spellings_key, form.SerializeToString()
        task = self._matchers.get(key)
        if task is None or (task.done() and task.exception()):
            task = asyncio.create_task(compiled())
            task.add_done_callback(asyncio.Task.exception)  # all who waited may have left
        _keep(self._matchers, key, task, _KEPT_MATCHERS)
        matcher = await asyncio.to_thread((await asyncio.shield(task)).deep_copy)
        return Grammar(matcher, tokenizer.vocab_size - 1, sampling.stop_token_ids)


def _keep(cache: dict[_Key, _Value], key: _Key, value: _Value, size: int) -> None:
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > size:
        del cache[next(iter(cache))]


async def _try_in_a_process(grammar: str) -> None:
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", trial.__file__, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
    )
    try:
        problem, _ = await asyncio.wait_for(child.communicate(grammar.encode()), _COMPILE_SECONDS)
    except TimeoutError:
        raise unusable(f"it did not compile within {_COMPILE_SECONDS} s") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
    if child.returncode == errno.EAGAIN:
        raise BlockingIOError(errno.EAGAIN, "the trial could not start its thread")
    if problem or child.returncode:
        raise unusable(problem.decode() or "it is too large or too deeply nested")
