"""Writes the page, and each chart as files of its own."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jinja2

from grpo_plugins.errors import DataError
from grpo_plugins.files import written_whole
from grpo_plugins.report import curves, drawing, intervals, summary, tables
from grpo_plugins.report.columns import paper_columns
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.export import as_csv
from grpo_plugins.report.paper import paper_table, with_base_models
from grpo_plugins.report.samples import shown_steps
from grpo_plugins.report.sections import Sections

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def check_outputs(page: Path | None, charts: Path | None, *, force: bool) -> None:
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"--out must end in .html, or a browser will not open it as a page: {page}")
    if page and page.exists() and not force:
        raise DataError(f"{page} exists. Choose another --out, or replace it with --force.")
    if charts and charts.is_dir() and any(charts.iterdir()) and not force:
        raise DataError(f"{charts} is not empty. Choose another --charts, or replace its charts with --force.")


def write_page(comparison: Comparison, out: Path) -> str:
    with_bases = with_base_models(replace(comparison, baseline=None))  # the differences have tables of their own
    page = _template("page.html", comparison).render(
        comparison=comparison,
        paper=paper_table(with_bases, paper_columns(with_bases)),
        evaluation=tables.compared(comparison, summary.evaluation_columns(comparison)),
        training=tables.compared(comparison, summary.training_columns(comparison)),
        sections=list(Sections(comparison)),
        samples=shown_steps(comparison),
        time_split=tables.time_split(comparison.arms),
        differences=tables.differences(comparison.arms),
        cells=curves.CELLS,
        last_share=f"{summary.LAST_SHARE:.0%}",
        confidence=f"{intervals.CONFIDENCE:.0%}",
        min_seeds=intervals.MIN_SEEDS,
    )
    _write(out, page)
    return f"Wrote {out}"


def write_charts(comparison: Comparison, folder: Path) -> str:
    """Each chart as an SVG with its legend, and as a CSV of the points that it draws."""
    template, names = _template("chart.svg", comparison), Counter[str]()
    for section in Sections(comparison):
        for chart in section.charts:
            stem = re.sub(r"\W+", "-", f"{section.title} {chart.title}".casefold())[-60:].strip("-")
            names[stem] += 1
            name = stem if names[stem] == 1 else f"{stem}.{names[stem]}"
            _write(folder / f"{name}.svg", template.render(section=section, chart=chart))
            rows = [[comparison.arms[arm].label, *point] for arm, *point in chart.points()]
            _write(folder / f"{name}.csv", as_csv([["arm", chart.x_title, "mean", "lowest", "highest"], *rows]))
    return f"Wrote {names.total()} charts to {folder}"


def _template(name: str, comparison: Comparison) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    looks = [drawing.look(index) for index in range(len(comparison.arms))]
    environment.globals.update(arms=comparison.arms, looks=looks, frame=drawing)
    return environment.get_template(name)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(path) as file:
            file.write(_NOT_IN_XML.sub(" ", text).encode(errors="replace"))
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None
