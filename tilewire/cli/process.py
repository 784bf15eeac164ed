"""Runs a coroutine as the life of a process: logging, signals, and the exit status."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine
from typing import Any, NoReturn

from tilewire.cli.logs import log_last_words, start_logging
from tilewire.errors import RequestError, StartupError

INTERRUPTED = 128 + signal.SIGINT  # the exit status after Ctrl-C
SOME_FAILED = 3  # that of a run which ended, but with failed requests


def run_process(
    name: str,
    main: Coroutine[Any, Any, None],
    log_level: str,
    log_format: str = "text",
    *,
    status_if_stopped: int = 0,
) -> NoReturn:
    start_logging(name, log_level, log_format)

    async def live() -> NoReturn:
        task = asyncio.create_task(main)
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP]):
            # Once only: a second Ctrl-C must not cut the clean-up short.
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        status = 1
        try:
            await task
            status = 0
        except asyncio.CancelledError:
            status = status_if_stopped
        except (StartupError, RequestError) as error:
            log_last_words(error)
        except BrokenPipeError:
            status = 128 + signal.SIGPIPE
        except Exception:
            logging.exception("stopped by an unexpected error")
        # A normal exit would wait for a thread that is in the middle of a load or a step.
        os._exit(status)

    asyncio.run(live())
