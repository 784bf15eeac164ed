"""Log lines on stderr, as text or as JSON, each with the id of the request that it is about."""

import json
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import Context
from datetime import UTC, datetime

from tilewire.serving.tracing import request_id

_READER_SECONDS = 1.0


class _Stderr(logging.Handler):
    """Drops lines while nothing reads them. Only its own thread then blocks, not the process."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="log")
        self._last_write = self._thread.submit(int)  # starts it; even an empty write can block
        wait([self._last_write])
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not self._last_write.done():
            self._dropped += 1
            return
        try:
            text = f"{self._note_of_drops()}{self.format(record)}\n"
        except Exception:
            self.handleError(record)
            return
        self._last_write = self._thread.submit(sys.stderr.write, text)  # it is line-buffered
        wait([self._last_write], _READER_SECONDS)  # so that a crash loses no line

    def _note_of_drops(self) -> str:
        dropped, self._dropped = self._dropped, 0
        if not dropped:
            return ""
        text = f"{dropped:,} log lines were dropped, as nothing read stderr"
        note = logging.makeLogRecord({"msg": text, "levelname": "WARNING"})
        return f"{Context().run(self.format, note)}\n"  # it is about no request


class _Text(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__(f"%(asctime)s {source}: %(about)s%(message)s", "%H:%M:%S")
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        if hasattr(record, "ends_command"):
            return f"{self._source}: error: {record.getMessage()}"
        record.about = f"[{own}] " if (own := request_id.get()) else ""
        return super().format(record)


class _Json(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": self._source,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def _without_the_quote(record: logging.LogRecord) -> bool:
    """aiohttp's errors quote what it could not parse, which may be a key or a prompt."""
    if record.exc_info and (kind := record.exc_info[0]):
        record.msg, record.exc_info = f"{record.msg} ({kind.__name__})", None
    return True


def start_logging(source: str, level: str, log_format: str) -> None:
    handler = _Stderr()
    handler.setFormatter((_Json if log_format == "json" else _Text)(source))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("aiohttp.server").addFilter(_without_the_quote)
    for package in ("", "_gateway", "_encoder", "_decoder", "_kernels"):
        logging.getLogger(f"tilewire{package}").setLevel(level.upper())


def log_last_words(error: Exception) -> None:
    logging.error("%s", error, extra={"ends_command": True})


def hide_progress_bars(_context: object, _option: object, log_format: str) -> str:
    """A flag's callback, since tqdm reads this when it is imported. gRPC's core writes no JSON."""
    if log_format == "json":
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return log_format
