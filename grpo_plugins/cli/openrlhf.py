"""`grpo-plugins openrlhf`: the patch, and each recipe's flags."""

import shlex
from typing import Annotated

import typer

from grpo_plugins.cli.check import Recipe

openrlhf = typer.Typer(help="Patch OpenRLHF, and print a recipe's flags for it.", no_args_is_help=True)


@openrlhf.command()
def patch() -> None:
    """Add the algorithm hooks to the installed OpenRLHF."""
    _set_patched(True)


@openrlhf.command()
def verify() -> None:
    """Exit with 0 if the installed OpenRLHF is patched, and with 2 if not."""
    from grpo_plugins.hosts.openrlhf import patching

    patching.verify(package := patching.installed_package())
    print(f"OpenRLHF {patching.VERSION} in {package} is patched.")


@openrlhf.command()
def revert() -> None:
    """Restore the installed OpenRLHF to its release."""
    _set_patched(False)


def _set_patched(patched: bool) -> None:
    from grpo_plugins.hosts.openrlhf import patching

    changed = patching.set_patched(package := patching.installed_package(), patched)
    state = f"{'now' if changed else 'already'} {'patched' if patched else 'as released'}"
    print(f"OpenRLHF {patching.VERSION} in {package} is {state}.")


@openrlhf.command()
def flags(
    recipe: Recipe,
    task: Annotated[
        str | None,
        typer.Option(help="math, constraints or code: adds that reward, and a prepared file's columns."),
    ] = None,
    prompts: Annotated[int | None, typer.Option(min=1, help="Prompts per rollout.")] = None,
    group_size: Annotated[int | None, typer.Option(min=1, help="Responses per prompt and wording.")] = None,
    prompt_length: Annotated[int | None, typer.Option(min=1, help="Most tokens in a prompt.")] = None,
    response_length: Annotated[int | None, typer.Option(min=1, help="Most tokens in a response.")] = None,
) -> None:
    """Print a recipe's flags for openrlhf.cli.train_ppo_ray. Sizes default to the recipe's."""
    from grpo_plugins.hosts.openrlhf import flags as host

    sizes = {
        host.PROMPTS: prompts,
        host.GROUP_SIZE: group_size,
        host.PROMPT_BUDGET: prompt_length,
        host.RESPONSE_BUDGET: response_length,
    }
    print(shlex.join(host.launch_flags(recipe, task, sizes)))
