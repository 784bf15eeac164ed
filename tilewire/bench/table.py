"""The figures as a Markdown table that also lines up in a terminal."""

from collections.abc import Sequence

from tilewire.bench.summary import Percentiles, Summary


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figure(value: float | None) -> str:
    """To three digits, and never with an exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value >= 1e-3 else "0"


def summary_table(summaries: Sequence[Summary]) -> str:
    columns = [_cells(summary) for summary in summaries]
    return markdown([[name, *(column[name] for column in columns)] for name in columns[0]])


def _cells(summary: Summary) -> dict[str, str]:
    tokens = summary.prompt_tokens, summary.cached_tokens, summary.output_tokens
    return {
        "Load": summary.load,
        "Requests answered / failed": f"{summary.answered} / {summary.failed}",
        "Tokens: prompt / cached / output": " / ".join(
            "-" if count is None else f"{count:,}" for count in tokens
        ),
        "Duration (s)": figure(summary.seconds),
        "Poisson arrivals/s, as drawn": figure(summary.sent_per_second),
        "Requests/s": figure(summary.requests_per_second),
        "Goodput (requests/s)": figure(summary.goodput_per_second),
        "Images/s": figure(summary.images_per_second),
        "Output tokens/s": figure(summary.tokens_per_second),
        "First token p50 / p90 / p99 (ms)": _spread(summary.first_token_ms),
        "Inter-token p50 / p90 / p99 (ms)": _spread(summary.inter_token_ms),
        "Per token p50 / p90 / p99 (ms)": _spread(summary.per_token_ms),
        "Whole answer p50 / p90 / p99 (ms)": _spread(summary.answer_ms),
    }


def _spread(times: Percentiles | None) -> str:
    return " / ".join(map(figure, (times.p50, times.p90, times.p99))) if times else "-"
