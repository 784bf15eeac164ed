"""The rows in which Tilewire meets its peers, each over streamed HTTP, in interleaved rounds."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.engines import Engine
from benchmarks.figures import spread
from benchmarks.workload import PANORAMA, PHOTO, questions
from tilewire.bench.summary import Goal, Summary
from tilewire.bench.table import figure, markdown
from tilewire.bench.trace import BenchError, Trace

_PROMPT_TOLERANCE = 8  # tokens that templates may differ by; one tile has 64
_STREAM_FIELDS: dict[str, dict[str, float]] = {
    "streams": {},
    # Some servers have a top_k and a min_p by default, which would leave them far fewer tokens.
    "sampled": {"temperature": 1, "top_p": 0.95, "top_k": 0, "min_p": 0},
}


@dataclass(frozen=True)
class Row:
    title: str
    target: float
    lower_is_better: bool = False


ROWS = {
    "first-token": Row("First token, 13-tile photo (s)", 1.5, lower_is_better=True),
    "images": Row("Images/s, 8 clients, 5 tiles, 64 tokens out", 1.5),
    "streams": Row("Tokens/s, 16 streams", 1.3),
    "sampled": Row("Tokens/s, 16 streams, temperature 1, top-p 0.95", 1.3),
    "one-stream": Row("Tokens/s, one stream after that photo", 1),
    "second-question": Row("Second question, first token (times sooner than the first)", 20),
}


class Contest:
    """The first engine is Tilewire."""

    def __init__(self, engines: Sequence[Engine], rows: Collection[str]) -> None:
        self.values: dict[str, dict[str, list[float]]] = {
            row: defaultdict(list) for row in ROWS if row in rows
        }
        self.problems: dict[str, str] = {}
        self._engines = engines
        self._prompt_tokens: dict[str, int] = {}

    def warm_up(self, engine: Engine) -> None:
        if self.values.keys() - _STREAM_FIELDS.keys():
            engine.ask(questions(1, PANORAMA, 2))
        engine.ask(questions(16, None, 4), 16)

    def play_round(self, best_peers: int | None) -> None:
        """With `best_peers`, a row is run only by Tilewire and that many of its best peers."""
        entrants = {row: self._entrants(row, best_peers) for row in self.values}
        cases: list[tuple[set[str], Callable[[Engine, set[str]], dict[str, float]]]] = [
            ({"first-token", "one-stream", "second-question"}, self._photo),
            ({"images"}, self._images),
            *(({row}, self._streams) for row in _STREAM_FIELDS),
        ]
        for rows, case in cases:
            for engine in self._engines:
                if own := {row for row in rows if engine.name in entrants.get(row, ())}:
                    try:
                        with engine.turn():
                            found = case(engine, own)
                    except BenchError as error:
                        self.problems[engine.name] = f"{', '.join(sorted(own))}: {error}"
                        print(f"{engine.name}, {self.problems[engine.name]}", file=sys.stderr)
                        continue
                    for row in sorted(found.keys() & self.values.keys()):
                        self.values[row][engine.name].append(found[row])
                        title = ROWS[row].title
                        print(f"{engine.name}: {title}: {figure(found[row])}", file=sys.stderr)

    def table(self) -> str:
        ours = self._engines[0].name
        lines = [
            [
                "Case",
                *(engine.name for engine in self._engines),
                "Result",
                "Target",
                "Met beside these",
            ]
        ]
        for row, values in self.values.items():
            target, peers, gain = ROWS[row].target, self._ranked_peers(row), None
            if values[ours] and row == "second-question":
                gain, against = median(values[ours]), "its first"
            elif values[ours] and peers:
                gain, against = median(values[ours]) / median(values[peers[0]]), peers[0]
                gain = 1 / gain if ROWS[row].lower_is_better else gain
            cells = [spread(values[engine.name]) for engine in self._engines]
            result = f"{figure(gain)}x {against}" if gain else "-"
            met = ("yes" if gain >= target else "no") if gain else "-"
            lines.append([ROWS[row].title, *cells, result, f"{target:g}x", met])
        return markdown(lines)

    def _ranked_peers(self, row: str) -> list[str]:
        values = self.values[row]
        names = [engine.name for engine in self._engines[1:] if values[engine.name]]
        return sorted(names, key=lambda n: median(values[n]), reverse=not ROWS[row].lower_is_better)

    def _entrants(self, row: str, best_peers: int | None) -> list[str]:
        names = [engine.name for engine in self._engines]
        if best_peers is None:
            return names
        # The second question's target is against Tilewire's own first.
        return names[:1] + self._ranked_peers(row)[: best_peers * (row != "second-question")]

    def _photo(self, engine: Engine, rows: set[str]) -> dict[str, float]:
        (question,) = questions(1, PHOTO)
        (first,) = self._same_work("photo", engine.ask([question]))
        found = {"first-token": first.first_token, "one-stream": 1 / first.per_token}
        if "second-question" in rows:
            again = replace(question, text="What colour is the sky?", max_tokens=1)
            (second,) = engine.ask([again], fresh=False)
            found["second-question"] = first.first_token / second.first_token
        return found

    def _images(self, engine: Engine, _rows: set[str]) -> dict[str, float]:
        traces = self._same_work("images", engine.ask(questions(8, PANORAMA), 8))
        return {"images": Summary.of("", traces, Goal()).images_per_second}

    def _streams(self, engine: Engine, rows: set[str]) -> dict[str, float]:
        (row,) = rows
        traces = engine.ask(questions(16, None), 16, **_STREAM_FIELDS[row])
        return {row: Summary.of("", self._same_work("streams", traces), Goal()).tokens_per_second}

    def _same_work(self, case: str, traces: list[Trace]) -> list[Trace]:
        """The length of its prompt shows whether an engine cut the same tiles as the first."""
        found = traces[0].prompt_tokens or 0
        expected = self._prompt_tokens.setdefault(case, found)
        if abs(found - expected) > _PROMPT_TOLERANCE:
            raise BenchError(f"its prompt has {found} tokens, not {expected}, so the work differs")
        return traces
