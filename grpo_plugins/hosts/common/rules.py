"""The rules of a method that hold on every host. Each adapter passes its own settings, with their names."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from grpo_plugins.api.draws import Prompt
from grpo_plugins.api.traits import declared
from grpo_plugins.core.method import Method
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.errors import suggest


def verl_only_problems(method: Method, host: str) -> Iterator[str]:
    for name in method.parts.declaring("allocates"):
        yield f"The sampler {name} varies the group size, which is fixed on {host}. Use verl."
    for name in method.parts.declaring("chooses"):
        yield f"The sampler {name} chooses prompts, which {host} cannot. Take it out of grpo.samplers."
    for name in method.parts.declaring("own_temperature"):
        yield f"{name} cannot have own_temperature on {host}, which scores all rows at one temperature."
    for name in method.turn_readers:
        yield f"{name} reads an episode's turns, and a response is one turn on {host}. Use verl."
    for name in method.parts.declaring("hints"):
        yield f"{name} gives a teacher hints, which {host} cannot show it. Use verl."
    if method.config.trainer != "sync":
        yield f"grpo.trainer={method.config.trainer} is one of verl's modes. On {host}, use sync."


def temperature_problems(setting: str, temperature: float) -> Iterator[str]:
    if not temperature > 0:
        yield f"{setting} is {temperature}, which makes a group's responses equal. It must be above 0."


def group_problems(method: Method, setting: str, responses: int) -> Iterator[str]:
    """Refuse groups too small for the estimator.

    `responses` is the size of a whole group, after the samplers have multiplied it.
    """
    estimator, allocator = method.parts.estimator, method.allocator
    if estimator is None or not method.needs_reward:
        return
    needs = f"{estimator.name} needs groups of {estimator.traits.min_group_size} or more"
    if responses < estimator.traits.min_group_size:
        yield f"{setting} gives groups of {responses}, too few to compare: {needs}."
    elif allocator and allocator.traits.min_draws:
        smallest = allocator.traits.min_draws * method.group_factor
        if smallest < estimator.traits.min_group_size:
            yield f"{needs}, but {allocator.name} may draw only {smallest}. See grpo.options.{allocator.name}."


def on_policy_problems(method: Method, updates: int, fix: str = "Set grpo.updates_per_rollout=4.") -> Iterator[str]:
    """Refuse a loss that needs several updates and gets one.

    `updates` counts the optimiser steps on one rollout, over all epochs.
    """
    loss = method.parts.loss
    if loss and loss.traits.needs_off_policy and updates == 1:
        yield f"{loss.name} with one update and one epoch per rollout is plain GRPO, since the ratio is always 1. {fix}"


def row_share_problems(method: Method, hosts_own_term: bool) -> Iterator[str]:
    """Refuse `kl_row_share` where it has no effect.

    `hosts_own_term` says whether the host adds a KL term or an entropy bonus.
    """
    if method.config.kl_row_share < 1 and not (method.parts.kl or hosts_own_term):
        yield "grpo.kl_row_share has no effect without a KL term, since dead rows do not run. Set it to 1."


def column_problems(method: Method, in_data: Collection[str], from_reward: Collection[str] | None) -> Iterator[str]:
    """Refuse a declared column that nothing supplies.

    `from_reward` holds what the reward function reports, or is None while that is unknown.
    """
    puts = rehearse(method).puts
    by_host = ["acc", "ground_truth", "response_text"] if method.declares("hints") else ["acc"]
    for part in method.parts.all():
        if part in method.parts.samplers:
            known, where = set(in_data), "the data"
        elif from_reward is not None and puts is not None:
            known, where = {*in_data, *from_reward, *puts, *by_host}, "the data or the reward function's result"
        else:
            continue
        for column in sorted(set(part.traits.columns) - known):
            hint = "Add it with `grpo-plugins rephrase`." if column == "rephrasings" else suggest(column, known)
            yield f"There is no column {column!r} in {where}, and {part.name} reads it. {hint}"


def rewording_problems(method: Method, prompts: Iterable[Prompt], source: str) -> Iterator[str]:
    """Refuse data in which a rewording sampler finds nothing to use. `prompts` is read only until one is reworded."""
    if not method.declares("rewords"):
        return
    if not any(draw.wording for prompt in prompts for draw in method.draws(prompt, prompt.group_size, step=1)):
        yield f"No row of {source} has a usable rephrasing: one that differs from the prompt and is not too long."


def clip_options(method: Method, *bounds: str) -> dict[str, Any]:
    """The options that set these bounds (`low`, `high` or `dual`), as keys of the recipe with their values.

    They are the loss's own, or if it has none, those that reach a loss which it calls.
    """
    loss = method.parts.loss
    if loss is None:
        return {}
    holders = {loss.function: loss.options}
    if not loss.traits.clip_bounds and rehearse(method).passed_on:
        holders = dict(method.parts.recipe.taken)
    return {
        f"grpo.options.{function.__name__}.{name}": options[name]
        for function, options in holders.items()
        for name, bound in declared(function, method.parts.recipe.given[function]).get("clip_bounds", {}).items()
        if bound in bounds and name in options
    }


def clip_value(method: Method, *bounds: str) -> float | None:
    """The one number that the loss has for all these bounds. None if it has several, or leaves one open."""
    values = set(clip_options(method, *bounds).values())
    return values.pop() if len(values) == 1 else None


def k3_beta(method: Method) -> float | None:
    """The coefficient of the KL term, if that is plain k3."""
    kl = method.parts.kl
    return kl.traits.k3_beta if kl else None
