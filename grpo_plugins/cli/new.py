"""`grpo-plugins new`."""

from pathlib import Path
from typing import Annotated

import typer


def new(
    kind: Annotated[str, typer.Argument(help="estimator, loss, correction, sampler, shaper or reward.")],
    name: Annotated[str, typer.Argument(help="The name of the plugin, its recipe and its folder, such as my_variant.")],
) -> None:
    """Write a plugin package in ./NAME, with a working example, a recipe and tests."""
    from grpo_plugins.scaffold import write_package

    folder = write_package(kind, name, Path())
    print(f"Wrote {folder}/. The {kind} is in {next(folder.rglob('__init__.py'))}. Next:\n")
    print(f'  pip install -e "./{folder}[test]"\n  pytest {folder}\n  grpo-plugins train {name}')
