"""`grpo-plugins prepare`"""

from pathlib import Path
from typing import Annotated

import typer

from grpo_plugins.data.settings import MATH_INSTRUCTION, PrepareSettings, Task
from grpo_plugins.extras import require_extra


def prepare(
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A .jsonl, .json, .csv, .tsv or .parquet file, or a Hub data set.")
    ],
    task: Annotated[Task, typer.Option(help="Which reward the data is for.")],
    out: Annotated[Path, typer.Option(help="The training file. NAME.val.parquet is written beside NAME.parquet.")],
    prompt_column: Annotated[str | None, typer.Option(help="The column with the question.")] = None,
    answer_column: Annotated[str | None, typer.Option(help="math: the column with the answer.")] = None,
    instruction: Annotated[
        str | None, typer.Option(help=f"math: the text after each question; '' for none. Default: {MATH_INSTRUCTION}")
    ] = None,
    system_prompt: Annotated[str | None, typer.Option(help="A system message for every row.")] = None,
    data_source: Annotated[str | None, typer.Option(help="verl's data_source. Default: the task's name.")] = None,
    val_fraction: Annotated[
        float, typer.Option(help="The share of questions held out; 0 writes no validation file.")
    ] = PrepareSettings.val_fraction,
    seed: Annotated[int, typer.Option(help="Chooses the held-out questions.")] = PrepareSettings.seed,
    subset: Annotated[str | None, typer.Option(help="Hub: the data set's configuration.")] = None,
    split: Annotated[str | None, typer.Option(help="Hub: the split to read. Default: train.")] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Report unusable rows and go on without them.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace existing output files.")] = False,
) -> None:
    """Turn raw data into verl's parquet, with a validation split."""
    require_extra("data", "pyarrow")
    from grpo_plugins.data.prepare import prepare_dataset

    settings = PrepareSettings(
        task=task,
        prompt_column=prompt_column,
        answer_column=answer_column,
        instruction=instruction,
        system_prompt=system_prompt,
        data_source=data_source,
        val_fraction=val_fraction,
        seed=seed,
        subset=subset,
        split=split,
        skip_bad_rows=skip_bad_rows,
    )
    print("\n".join(prepare_dataset(source, out, settings, force=force)))
