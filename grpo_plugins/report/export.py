"""The summary as CSV, LaTeX or Markdown. Whatever a label or a data source is called, it stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from grpo_plugins.report.columns import chosen_columns, every_column, paper_columns
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.paper import Entry, PaperTable, paper_table, with_base_models
from grpo_plugins.report.summary import Column

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "†": r"$^\dagger$", "…": r"\ldots{}"}
    # After the \\ that ends a row, a bare [ or * would be read as its argument.
    | {"[": "{[}", "*": "{*}", "`": r"\textasciigrave{}"}
)
# An underscore inside a word is already plain. The last two would start a link.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def summary_as(form: str, comparison: Comparison, names: Sequence[str] = ()) -> str:
    """Return the summary table.

    `form` is csv, latex or markdown, and `names` choose the columns. A CSV, being for programs, has all.
    """
    if form == "csv":
        return as_csv(
            _number_rows(comparison, chosen_columns(comparison, names) if names else every_column(comparison))
        )
    comparison = with_base_models(comparison)
    table = paper_table(comparison, chosen_columns(comparison, names) if names else paper_columns(comparison))
    return {"latex": _as_latex, "markdown": _as_markdown}[form](table)


def as_csv(rows: list[list[str | float | None]]) -> str:
    """Return rows as CSV in which text stays text.

    A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
    """
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for row in rows:
        writer.writerow(_csv_cell(cell) for cell in row)
    return text.getvalue()


def _csv_cell(cell: str | float | None) -> str:
    if not isinstance(cell, str):
        return "" if cell is None else f"{cell:.10g}"
    # A spreadsheet that is set to semicolons starts a new cell after each one.
    return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", _one_line(cell))


def _title(column: Column) -> str:
    source = f"eval {column.source}".strip() if column.eval_key else column.source
    return f"{column.measure.title} ({source})" if source else column.measure.title


def _number_rows(comparison: Comparison, columns: list[Column]) -> list[list[str | float | None]]:
    baseline = comparison.baseline
    endings = ["", " std", " difference", " difference low", " difference high"] if baseline else ["", " std"]
    rows: list[list[str | float | None]] = [
        ["Arm", "Seeds", "Step", *(_title(column) + ending for column in columns for ending in endings), "Notes"]
    ]
    for arm in comparison.arms:
        numbers: list[float | None] = []
        notes = []
        for column in columns:
            figure = column.figure(arm)
            numbers += [figure.mean, figure.std] if figure else [None, None]
            caveats = figure.caveats if figure else []
            if baseline and (change := column.difference(arm, baseline)):
                numbers += [change.mean, *(change.interval or (None, None))]
                caveats += change.caveats
            elif baseline:
                numbers += [None, None, None]
            if caveats:
                notes.append(f"{_title(column)}: {', '.join(caveats)}.")
        rows.append([arm.label, arm.seeds, arm.last_step, *numbers, " ".join(notes)])
    return rows


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX))


def _latex_figure(text: str) -> str:
    return re.sub(r"-(?=\d)", "$-$", _latex(text))


def _latex_row(row: list[Entry], escape: Callable[[str], str]) -> list[str]:
    """Return a row's lines of LaTeX.

    The details get a line of their own, which keeps the table narrow enough for a page.
    """
    label, *entries = row
    texts = [rf"\textbf{{{escape(entry.text)}}}" if entry.bold else escape(entry.text) for entry in entries]
    first = " & ".join([_latex(label.text), *texts])
    if not any(entry.detail for entry in entries):
        return [rf"{first} \\"]
    details = [rf"{{\scriptsize {escape(entry.detail)}}}" if entry.detail else "" for entry in entries]
    return [rf"{first} \\[-3pt]", rf" & {' & '.join(details)} \\[2pt]"]


def _as_latex(table: PaperTable) -> str:
    """Return the table as a plain tabular, which needs no package."""
    width = len(table.head)
    lines = [rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}", r"\hline", *_latex_row(table.head, _latex), r"\hline"]
    lines += [line for row in table.rows for line in _latex_row(row, _latex_figure)]
    lines += [r"\hline", *(rf"\multicolumn{{{width}}}{{l}}{{\scriptsize {_latex(note)}}} \\" for note in table.notes)]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _as_markdown(table: PaperTable) -> str:
    def figure(entry: Entry) -> str:
        """Return a figure as Markdown. Its text is ours, so needs no escapes."""
        return f"{f'**{entry.text}**' if entry.bold else entry.text} {entry.detail}".strip()

    head = [_markdown(f"{entry.text} ({entry.detail})" if entry.detail else entry.text) for entry in table.head]
    body = [[_markdown(label.text), *map(figure, entries)] for label, *entries in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in (head, [":--", *("--:" for _ in head[1:])], *body)]
    return "\n".join([*lines, *(["", " ".join(table.notes)] if table.notes else []), ""])
