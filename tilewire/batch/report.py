"""Progress and the summary, on stderr."""

import sys
import time
from collections import Counter

from tqdm import tqdm

from tilewire.client import Answer, Error

_LOG_SECONDS = 30
_FAILURES_SHOWN = 5
_METER = "{n:,} of {total:,} ({percentage:.0f}%), {rate_noinv_fmt}, {remaining} left{postfix}"


def say(text: str) -> None:
    tqdm.write(f"tilewire: {text}", file=sys.stderr)


class Report:
    def __init__(self, total: int, answered: int, failed: Counter[str]) -> None:
        self.failed = failed
        self._total, self._answered = total, answered
        self._earlier = self._done
        self._cut_off = self._shown = 0
        self._began = self._logged = time.monotonic()
        self._bar = tqdm(
            total=total,
            initial=self._earlier,
            unit=" inputs",
            smoothing=0,  # answers come in bursts, so the mean foretells more than the last few
            miniters=0,
            dynamic_ncols=True,
            bar_format="{bar:20} " + _METER,
            disable=not sys.stderr.isatty(),
        )

    @property
    def _done(self) -> int:
        return self._answered + self.failed.total()

    def count(self, input_id: str, result: Answer | Error) -> None:
        if isinstance(result, Answer):
            self._answered += 1
            self._cut_off += result.choices[0].finish_reason == "length"
            return
        self.failed[result.reason] += 1
        if self._shown < _FAILURES_SHOWN:
            self._shown += 1
            say(f"{input_id!r} failed: {result}")

    def show(self) -> None:
        failures = f"{self.failed.total():,} failed" if self.failed else ""
        if not self._bar.disable:
            self._bar.set_postfix_str(failures, refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            say(self._meter(failures))

    def finish(self) -> None:
        self._bar.update(self._done - self._bar.n)
        self._bar.close()
        if not sys.stderr.isatty():
            say(self._meter(""))
        parts = [f"{self._answered:,} answered", f"{self.failed.total():,} failed"]
        if self.failed:
            reasons = (f"{count:,} {reason}" for reason, count in self.failed.most_common())
            parts[-1] += f" ({', '.join(reasons)})"
        if self._done < self._total:
            parts.append(f"{self._total - self._done:,} left, which the same command resumes")
        say(", ".join(parts))
        if self._cut_off:
            say(f"{self._cut_off:,} of this run's answers were cut off at the token limit")

    def _meter(self, failures: str) -> str:
        return tqdm.format_meter(
            self._done,
            self._total,
            time.monotonic() - self._began,
            unit=" inputs",
            bar_format=_METER,
            postfix=failures,
            initial=self._earlier,
        )
