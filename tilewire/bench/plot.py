"""Latencies and rates under each load, as a picture. It needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewire.bench.session import Run
from tilewire.bench.summary import Goal, Summary


def plot(path: Path, title: str, runs: Sequence[Run], goal: Goal) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    first, between, rates = (figure.add_subplot(1, 3, place) for place in (1, 2, 3))
    answered = {run.summary.load: [t for t in run.traces if t.error is None] for run in runs}
    firsts = {load: [t.first_token for t in traces] for load, traces in answered.items()}
    gaps = {load: [gap for t in traces for gap in t.gaps] for load, traces in answered.items()}
    _distributions(first, "First token", firsts, goal.first_token_ms)
    _distributions(between, "Inter-token", gaps, None)

    summaries, places = [run.summary for run in runs], range(len(runs))
    answers = [each.requests_per_second for each in summaries]
    rates.bar(places, answers, color="lightgrey", label="answered")
    if goal != Goal():
        good = [each.goodput_per_second for each in summaries]
        rates.bar(places, good, 0.5, label="within the goal")
    rates.set_xticks(places, [*map(_label, summaries)])
    rates.set(title="Throughput and goodput", ylabel="requests/s")
    rates.margins(y=0.2)  # room for the legend above the bars
    rates.legend(loc="upper center", ncols=2)
    figure.savefig(path)


def _label(summary: Summary) -> str:
    failed = sum(summary.errors.values())
    return summary.load.replace(", ", "\n") + f"\n{failed} failed" * bool(failed)


def _distributions(
    axes: Axes, title: str, seconds: dict[str, list[float]], goal_ms: float | None
) -> None:
    for index, (load, values) in enumerate(seconds.items()):
        if values:
            axes.ecdf([1e3 * value for value in values], label=load, color=f"C{index}")
    if goal_ms is not None:
        axes.axvline(goal_ms, color="grey", linestyle="--", label="goal")
    axes.set(title=title, xlabel="ms", ylabel="share at or below")
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    if any(seconds.values()):
        axes.legend()
