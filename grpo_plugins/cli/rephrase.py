"""`grpo-plugins rephrase`"""

from pathlib import Path
from typing import Annotated

import typer

from grpo_plugins.data.settings import (
    DEFAULT_RETRIES,
    DEFAULT_TEMPERATURE,
    DEFAULT_TIMEOUT,
    RephraseSettings,
)
from grpo_plugins.endpoints import DEFAULT_KEY_VARIABLE
from grpo_plugins.extras import require_extra


def rephrase(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A parquet file in verl's format.")],
    out: Annotated[Path, typer.Option(help="The file to write. Replies are saved in OUT.journal as they come.")],
    model: Annotated[
        str, typer.Option(help="The model's name at --endpoint; without one, a transformers model to run here.")
    ],
    endpoint: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible base URL, such as http://localhost:8000/v1.")
    ] = None,
    n: Annotated[int, typer.Option("--n", "-n", help="Rephrasings wanted for each row.")] = RephraseSettings.n,
    attempts: Annotated[int | None, typer.Option(help="The most replies to ask for, per row. Default: 2N.")] = None,
    fixed_text: Annotated[
        list[str] | None,
        typer.Option(help="Text before or after the question that must stay as it is. Repeatable; '' for none."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help=f"Default: {DEFAULT_TEMPERATURE}, if the model takes one.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest reply.")] = RephraseSettings.max_tokens,
    seed: Annotated[int, typer.Option(help="Every request's seed derives from it.")] = RephraseSettings.seed,
    concurrency: Annotated[
        int, typer.Option(help="Requests in flight, or a local model's batch size.")
    ] = RephraseSettings.concurrency,
    api_key_env: Annotated[
        str | None, typer.Option(help=f"Endpoint: the variable that holds the key. Default: {DEFAULT_KEY_VARIABLE}.")
    ] = None,
    retries: Annotated[
        int | None, typer.Option(help=f"Endpoint: retries of a failed request. Default: {DEFAULT_RETRIES}.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help=f"Endpoint: seconds to wait for a reply. Default: {DEFAULT_TIMEOUT}.")
    ] = None,
    max_unanswered: Annotated[
        float, typer.Option(help="Stop if more than this share of the questions is refused, or gets no whole reply.")
    ] = RephraseSettings.max_unanswered,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an existing output file or rephrasings column.")
    ] = False,
) -> None:
    """Add rephrasings of each question, for TA-GRPO. Run it again to resume."""
    require_extra("rephrase", "pyarrow")
    from grpo_plugins.data.rephrase import rephrase_dataset

    settings = RephraseSettings(
        model=model,
        endpoint=endpoint,
        n=n,
        attempts=attempts,
        fixed_texts=tuple(fixed_text or ()),
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
        concurrency=concurrency,
        api_key_env=api_key_env,
        retries=retries,
        timeout=timeout,
        max_unanswered=max_unanswered,
    )
    print("\n".join(rephrase_dataset(source, out, settings, force=force)))
