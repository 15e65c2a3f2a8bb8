"""`grpo-plugins train`: checks, prints the stock command, runs it and follows it."""

import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from grpo_plugins.cli.check import Overrides, Recipe, checked_launch, describe
from grpo_plugins.cli.process import locked_log, run_to_the_end, writing_to
from grpo_plugins.errors import GrpoError


def train(
    recipe: Recipe,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder; an earlier run's is resumed. [default: runs/RECIPE-TIME]")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Sets every seed of the run, as the override seed=N does.")] = None,
) -> None:
    """Train with a recipe, through unmodified verl."""
    out = (out or Path("runs", f"{Path(recipe).stem}-{time.strftime('%Y%m%d-%H%M%S')}")).expanduser().resolve()
    overrides = overrides or []
    if seed is not None:
        if any(line.lstrip("+").startswith("seed=") for line in overrides):
            raise GrpoError("Give the seed once: as --seed, or as seed=.")
        overrides = [*overrides, f"seed={seed}"]
    check_and_train(recipe, overrides, out)


def check_and_train(recipe: str, overrides: list[str], out: Path, to_resume: str | None = None) -> None:
    """Check a run, then train it. `to_resume` replaces the advice that is printed after an interruption."""
    started = time.monotonic()
    own_data = any("data.train_files=" in override for override in overrides)
    print("Checking the run." + ("" if own_data else " A toy task builds its model on first use."), flush=True)
    with writing_to(out):
        launch = checked_launch(recipe, overrides, out)

    from grpo_plugins.cli.progress import Progress
    from grpo_plugins.hosts.verl.run.signs import STOP_FILE
    from grpo_plugins.sweep.runs import FINISHED

    with locked_log(out) as log:
        print(f"{describe(launch)}\n\nThe same run with verl's own command:\n  {shlex.join(launch.command)}\n")
        (out / FINISHED).unlink(missing_ok=True)
        advice = f"Run the same command with --out {shlex.quote(str(out))} to resume from a checkpoint."
        progress = Progress(out / "metrics.jsonl")
        stop_file = out / STOP_FILE if launch.config.trainer.save_freq > 0 else None
        run_to_the_end(launch.command, log, launch.secrets, progress, to_resume or advice, stop_file)
    (out / FINISHED).touch()
    print(progress.summary(launch.config, time.monotonic() - started))
