"""`grpo-plugins report`"""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TextIO

import typer

from grpo_plugins.errors import ConfigError
from grpo_plugins.extras import require_extra


class TableFormat(StrEnum):
    csv = "csv"
    latex = "latex"
    markdown = "markdown"


def report(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="A run folder, a result of `eval`, a folder of them, or a verl file log. NAME=PATH names its arm.",
        ),
    ],
    out: Annotated[Path | None, typer.Option(help="The page to write, NAME.html.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing page or charts.")] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="The arm to measure the others against: its label or its folder.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Any logged metric, as a chart and a column. Repeatable.")
    ] = None,
    table: Annotated[TableFormat | None, typer.Option(case_sensitive=False, help="Print the table.")] = None,
    columns: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="The table's columns: benchmarks, figures such as pass@8, average, or all."),
    ] = None,
    charts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder in which to write each chart as SVG and as CSV.")
    ] = None,
) -> None:
    """Compare runs over their seeds: on one self-contained HTML page, as a table, or as charts."""
    require_extra("report", "jinja2")
    from grpo_plugins.report.comparison import compare
    from grpo_plugins.report.export import summary_as
    from grpo_plugins.report.page import check_outputs, write_charts, write_page

    if not (out or table or charts):
        raise ConfigError("Say what to write: --out report.html, --table markdown or --charts DIR.")
    if columns is not None and not table:
        raise ConfigError("--columns has no effect without --table.")
    out, charts = out and out.expanduser(), charts and charts.expanduser()
    check_outputs(out, charts, force=force)
    comparison = compare(runs, baseline, metric or [])
    text = table and summary_as(table, comparison, [] if columns is None else columns.split(","))
    lines = comparison.describe()
    if out:
        lines.append(write_page(comparison, out))
    if charts:
        lines.append(write_charts(comparison, charts))
    # The table has the standard output to itself, so that it can be sent to a file.
    _show("".join(f"{line}\n" for line in lines), sys.stderr if table else sys.stdout)
    if text:
        _show(text, sys.stdout)


def _show(text: str, stream: TextIO) -> None:
    stream.write(text.encode(errors="replace").decode())  # a file's name need not be valid text
