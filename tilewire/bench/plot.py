"""Latencies and rates under each load, as a picture. It needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewire.bench.session import Run
from tilewire.bench.summary import Goal, Summary

_COLOURS, _LINES = 10, ("-", "--", ":", "-.")  # matplotlib's colours repeat


def plot(path: Path, title: str, runs: Sequence[Run], goal: Goal) -> None:
    figure = Figure(figsize=(14, max(4, 1.5 + len(runs) / 4)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    first, between, rates = (figure.add_subplot(1, 3, place) for place in (1, 2, 3))
    summaries, places = [run.summary for run in runs], range(len(runs))
    labels = [*map(_label, summaries)]
    answered = [[trace for trace in run.traces if trace.error is None] for run in runs]
    firsts = [[trace.first_token for trace in traces] for traces in answered]
    gaps = [[gap for trace in traces for gap in trace.gaps] for traces in answered]
    _distributions(first, "First token", labels, firsts, goal.first_token_ms)
    _distributions(between, "Inter-token", labels, gaps, None)

    answers = [each.requests_per_second for each in summaries]
    rates.barh(places, answers, color="lightgrey", label="answered")
    if goal != Goal():
        good = [each.goodput_per_second for each in summaries]
        rates.barh(places, good, 0.5, label="within the goal")
    rates.set_yticks(places, labels)
    rates.set(title="Throughput and goodput", xlabel="requests/s", xlim=(0, None))
    rates.set_ylim(len(runs) - 0.5, -0.6 - len(runs) / 7)  # downwards, with room for the legend
    rates.legend(loc="upper center", ncols=2)
    figure.savefig(path)


def _label(summary: Summary) -> str:
    return f"{summary.load}, {summary.failed} failed" if summary.failed else summary.load


def _distributions(
    axes: Axes, title: str, labels: list[str], seconds: list[list[float]], goal_ms: float | None
) -> None:
    for index, (label, values) in enumerate(zip(labels, seconds, strict=True)):
        if values:
            line = _LINES[index // _COLOURS % len(_LINES)]
            axes.ecdf([1e3 * value for value in values], label=label, color=f"C{index}", ls=line)
    if goal_ms is not None:
        axes.axvline(goal_ms, color="grey", linestyle="--", label="goal")
    axes.set(title=title, xlabel="ms", ylabel="share at or below")
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    if any(seconds):
        axes.legend(fontsize="small")
