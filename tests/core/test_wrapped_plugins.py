"""A plugin that calls another one gives it the recipe's options."""

import pytest
import torch
from support.plugins import registry_with

from grpo_plugins import Method, Tokens
from grpo_plugins.core.registry import installed
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.estimators.zscore import zscore
from grpo_plugins.hosts.common.rules import clip_options
from grpo_plugins.losses.ppo import ppo

OLD = torch.tensor([[0.2, 0.2]]).log()


def wraps_ppo(tokens):
    return ppo(tokens.with_advantages(tokens.advantages))


def sets_the_clip(tokens):
    return ppo(tokens, clip_high=0.1)


def wraps_zscore(groups):
    return zscore(groups)


def under(recipe, **changes):
    registry = registry_with(losses=[wraps_ppo, sets_the_clip], estimators=[wraps_zscore])
    block = Method.from_recipe(recipe).config.model_dump() | changes
    return Method.from_config(block, registry=registry, response_budget=10)


@pytest.mark.parametrize(
    ("recipe", "loss", "bound"),
    [("dapo", "wraps_ppo", 1.28), ("grpo", "wraps_ppo", 1.2), ("dapo", "sets_the_clip", 1.1)],
)
def test_the_inner_loss_clips_as_the_recipe_says_unless_the_call_says_otherwise(recipe, loss, bound):
    given = (OLD + 1, OLD, torch.ones(1), torch.ones(1, 2))
    assert under(recipe, loss=loss).loss(*given)[0].item() == pytest.approx(-bound)
    assert ppo(Tokens(*given)).mean().item() == pytest.approx(-1.2)  # outside a method, its own default


def test_it_holds_for_an_estimator_too():
    rows = [1, 0, 0, 3, 1], "aaabb"
    assert under("lite_ppo", estimator="wraps_zscore").advantages(*rows).equal(under("lite_ppo").advantages(*rows))


def test_a_host_learns_which_options_are_passed_on():
    assert clip_options(under("dapo", loss="wraps_ppo"), "high") == {"grpo.options.ppo.clip_high": 0.28}
    passed_on = rehearse(under("dapo", loss="sets_the_clip")).passed_on
    assert passed_on == {"grpo.options.ppo.clip_low": 0.2, "grpo.options.ppo.dual_clip": None}


def test_only_the_distillation_losses_take_another_built_ins_options():
    assert clip_options(under("rlsd"), "high") == {"grpo.options.ppo.clip_high": 0.28}
    assert clip_options(under("grpo_opd"), "high") == {"grpo.options.ppo.clip_high": 0.2}
    for kind in ("loss", "estimator"):
        for name in installed().names(kind) - {"teacher_weight", "distill", "decoupled"}:  # the last has no defaults
            assert rehearse(under("grpo", **{kind: name})).passed_on == {}, name
