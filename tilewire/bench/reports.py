"""A benchmark's results as files, and as a table on stdout."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from tilewire.bench.progress import tell
from tilewire.bench.session import Session
from tilewire.bench.table import summary_table
from tilewire.bench.trace import Trace, without_login


def report(
    session: Session, flags: Mapping[str, Any], json_path: Path | None, plot_path: Path | None
) -> bool:
    """Returns whether all went where it was meant to. One place that fails costs no other."""
    writers = (
        (json_path, partial(_write_json, session, flags)),
        (plot_path, partial(_plot, session)),
    )
    problems = [problem for path, write in writers if path and (problem := _save(path, write))]
    table = summary_table([run.summary for run in session.runs])
    try:
        click.echo(table)
    except OSError as error:  # Ctrl-C ends a `tee` too
        problems.append(f"cannot write to stdout ({error.strerror}), so here it is:\n{table}")
    for problem in problems:
        tell(f"tilewire: error: {problem}")
    return not problems


def _save(path: Path, write: Callable[[Path], None]) -> str | None:
    """Returns the problem, if any. A long run's results get a second place."""
    try:
        write(path)
        return None
    except OSError as error:
        problem = f"cannot write {path} ({error.strerror})"
    try:
        write(spare := Path(tempfile.mkdtemp(prefix="tilewire-bench-"), path.name))
    except OSError as error:
        return f"{problem}, nor a temporary file ({error.strerror}); choose another disk"
    return f"{problem}; it is in {spare} instead"


def _plot(session: Session, path: Path) -> None:
    from tilewire.bench.plot import plot  # here, as matplotlib is optional

    plot(path, session.model, session.runs, session.goal)


def _write_json(session: Session, flags: Mapping[str, Any], path: Path) -> None:
    loads = [
        {
            **asdict(run.summary),
            "warnings": run.warnings,
            "requests": [_request(trace, run.traces[0].start) for trace in run.traces],
        }
        for run in session.runs
    ]
    whole = {
        "server": without_login(session.target.server),
        "model": session.model,
        "seed": session.seed,
        "flags": flags,
        "goal": asdict(session.goal),
        "loads": loads,
    }
    path.write_text(json.dumps(whole, indent=1, default=str) + "\n")


def _request(trace: Trace, origin: float) -> dict[str, Any]:
    """With its times in seconds since the load began."""
    pieces = [round(time - origin, 6) for time in trace.pieces]
    return asdict(trace) | {
        "start": trace.start - origin,
        "end": trace.end - origin,
        "pieces": pieces,
    }
