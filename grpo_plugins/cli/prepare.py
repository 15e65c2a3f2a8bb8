"""`grpo-plugins prepare`"""

from pathlib import Path
from typing import Annotated

import typer

from grpo_plugins.data.settings import MATH_INSTRUCTION, AnswerIs, PrepareSettings
from grpo_plugins.extras import require_extra


def prepare(
    source: Annotated[
        str,
        typer.Argument(
            metavar="IN", help="A .jsonl, .json, .csv, .tsv or .parquet file; a Hub data set, or its folder."
        ),
    ],
    task: Annotated[
        str, typer.Option(help="The reward that the data is for: math, constraints, code, judge or your own.")
    ],
    out: Annotated[Path, typer.Option(help="The training file. NAME.val.parquet is written beside NAME.parquet.")],
    prompt_column: Annotated[str | None, typer.Option(help="The column with the question.")] = None,
    answer_column: Annotated[str | None, typer.Option(help="The column with the answer, tests or reference.")] = None,
    context_column: Annotated[
        str | None, typer.Option(help="math: the column with text to put before the question; '' for none.")
    ] = None,
    options_column: Annotated[
        str | None, typer.Option(help="math: the column with a question's options; '' for none.")
    ] = None,
    answer_is: Annotated[
        AnswerIs | None, typer.Option(help="math: how an answer names an option, if not by its letter.")
    ] = None,
    decimal_mark: Annotated[
        str | None, typer.Option(help="math: ',' if the answer 2,5 means 2.5, or else '.'.")
    ] = None,
    instruction: Annotated[
        str | None, typer.Option(help=f"The text after each question; '' for none. For math: {MATH_INSTRUCTION}")
    ] = None,
    remove_text: Annotated[list[str] | None, typer.Option(help="Text to take out of the prompts. Repeatable.")] = None,
    keep: Annotated[list[str] | None, typer.Option(help="A column to carry along, in extra_info. Repeatable.")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="A system message for every row.")] = None,
    data_source: Annotated[
        str | None, typer.Option(help="verl's data_source. Default: the row's own, or the task's name.")
    ] = None,
    val_fraction: Annotated[
        float, typer.Option(help="The share of questions held out; 0 writes no validation file.")
    ] = PrepareSettings.val_fraction,
    seed: Annotated[int, typer.Option(help="Chooses the held-out questions.")] = PrepareSettings.seed,
    subset: Annotated[str | None, typer.Option(help="Hub: the data set's configuration.")] = None,
    split: Annotated[
        str | None, typer.Option(help="Hub: the split, or a slice of it. Default: train, or the only one.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Report unusable rows and go on without them.")
    ] = False,
    keep_repeats: Annotated[bool, typer.Option("--keep-repeats", help="Keep exact copies of a row.")] = False,
    ignore_pictures: Annotated[
        bool, typer.Option("--ignore-pictures", help="math: keep the text of a row that has a picture.")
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
        context_column=context_column,
        options_column=options_column,
        answer_is=answer_is,
        decimal_mark=decimal_mark,
        instruction=instruction,
        removed_texts=tuple(remove_text or ()),
        kept_columns=tuple(keep or ()),
        keep_repeats=keep_repeats,
        ignore_pictures=ignore_pictures,
        system_prompt=system_prompt,
        data_source=data_source,
        val_fraction=val_fraction,
        seed=seed,
        subset=subset,
        split=split,
        skip_bad_rows=skip_bad_rows,
    )
    print("\n".join(prepare_dataset(source, out, settings, force=force)))
