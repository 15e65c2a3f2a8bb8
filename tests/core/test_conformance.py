"""Every built-in passes the conformance kit, and each of its checks catches a plugin that is wrong in that way."""

import itertools
import random
import re
from dataclasses import replace

import pytest
import torch

from grpo_plugins import ConfigError, Draw, PluginError, Positive, declare
from grpo_plugins.core.registry import BUILT_IN, installed
from grpo_plugins.testing import check_plugin

calls = itertools.count()
REWORDED = [{"role": "user", "content": "Six times seven?"}]
NEEDED = {"decoupled": {"rewards": ["reward", "acc"]}}
VARIANTS = [
    ("estimator", "decoupled", {"rewards": ["acc", "n_constraints"]}),
    ("shaper", "mark_ties", {"right_above": 0.5}),
    ("sampler", "mopps", {"decay": 0.5, "factor": 2}),
    ("loss", "clipped_weight", {"against": "sampler", "clip_low": 0.2}),
    ("loss", "divergence_mask", {"divergence": "kl", "delta": 0.05, "against": "old", "cap": 3}),
    ("shaper", "max_variance", {"keep": 3}),
    ("shaper", "whiten", {"over": "tokens"}),
    *[("estimator", "zscore", {"std": std}) for std in ("population", "batch", "none")],
    ("estimator", "dual_anchor", {"goal_center": "group_mean"}),
    ("estimator", "dual_anchor", {"goal_center": "half", "scale": "code", "prospect": False}),
    ("estimator", "dual_anchor", {"alpha": 0}),
    *[("estimator", "pass_at_k", {"k": k}) for k in (1, 16)],
    ("loss", "ppo", {"dual_clip": 1.5}),
    ("loss", "abc", dict.fromkeys(["eps1", "eps2", "eps3", "eps4"])),
    ("loss", "high_entropy", {"share": 0.7}),
    ("sampler", "multi_temperature", {"own_temperature": True}),
    ("sampler", "rephrase", {"n": 1, "anchor": False}),
    ("shaper", "group_length", {"right_from": 0.5}),
]


def policy(tokens):
    return -tokens.advantages * tokens.ratio


def once(pool, counts):
    return torch.zeros_like(pool.drawn) + (0 if pool.round else counts)


def centres_in_place(groups):
    groups.rewards -= groups.mean
    return groups.rewards


def bad_default(groups, *, eps: Positive = 0):
    return groups.centered


def keeps_its_own_mean(groups):
    groups.state["mean"] = groups.mean.mean()
    return groups.centered


def mutes_the_first(groups):
    groups.mute(torch.arange(groups.size) == 0)
    return groups.rewards


def refuses_ties(groups):
    groups.require(~groups.tied, "it needs a spread")
    return groups.centered


def ratings_only(groups):
    groups.require((groups.rewards >= 1) & (groups.rewards <= 5), "it needs ratings from 1 to 5")
    return groups.centered


def clamps_in_place(tokens):
    tokens.advantages.clamp_(-1, 1)
    return policy(tokens)


def reports_sometimes(tokens):
    if (tokens.ratio > 1.2).any():
        tokens.report("clipped", tokens.ratio > 1.2)
    return policy(tokens)


def cispo(tokens):
    return -tokens.ratio.clamp(max=1.2).detach() * tokens.advantages * tokens.log_probs


def edits_the_prompt(prompt, draws):
    prompt.messages[-1]["content"] += " Think."
    return draws


def until_right(prompt, draws):
    return draws or ([] if any(reward for _, reward in prompt.results) else [Draw()])


def reworded(prompt, draws, wording=1, careful=True):
    if careful and not prompt.fits(REWORDED):
        return draws
    return [replace(draw, wording=wording, messages=REWORDED) for draw in draws]


def forgets_rewards(pool):
    pool.rewards[0].clear()
    return once(pool, 1)


def drops_the_unsolved(pool):
    pool.history[:, 0] += torch.tensor([bool(rewards) and not any(rewards) for rewards in pool.rewards])
    return once(pool, (pool.history[:, 0] == 0) | (torch.arange(len(pool.drawn)) == 0))


# kind, the check that must fail, a phrase of its advice, the plugin, its traits
WRONG = [
    *[(kind, "state", "once per group size", keeps_its_own_mean, {}) for kind in ("estimator", "shaper")],
    ("estimator", "signature", "keyword-only", lambda groups, eps=0.1: groups.centered, {}),
    ("estimator", "signature", "eps=0", bad_default, {}),
    ("estimator", "runs", "must return a tensor of shape", lambda g: g.centered.flatten(), {}),
    ("estimator", "runs", r"AttributeError at .*test_conformance.py:\d+", lambda g: g.centred, {}),
    ("estimator", "runs", r"declare\(columns=\('level',\)", lambda g: g.centered * g.column("level"), {}),
    ("estimator", "runs", r"Pass rewards=", ratings_only, {}),
    ("estimator", "inputs_unchanged", "groups.rewards in place", centres_in_place, {}),
    ("estimator", "repeatable", "no state", lambda g: g.centered * (1 + next(calls)), {}),
    ("estimator", "declarations", "entropy does not apply", lambda g: g.centered, {"entropy": True}),
    ("estimator", "declarations", "never reads the column 'acc'", lambda g: g.centered, {"columns": "acc"}),
    ("estimator", "ties", "returned nan.*Guard the divisor", lambda g: g.centered / g.population_std, {}),
    ("estimator", "ties", "needs a spread", refuses_ties, {}),
    ("estimator", "small_groups", "1 to 3 rows", lambda g: g.centered / (g.rewards.std(1, keepdim=True) + 1), {}),
    ("estimator", "extremes", "groups.require", lambda g: g.centered * g.mean.exp(), {}),
    ("estimator", "extremes", "too much for float32", lambda g: g.centered**5, {}),
    ("estimator", "row_order", "equal rows equal", lambda g: g.rewards.argsort(1).argsort(1) - (g.size - 1) / 2, {}),
    ("estimator", "other_groups", "batch_rewards", lambda g: g.centered / (g.rewards.std(correction=0) + 1), {}),
    ("estimator", "padding", "turn_mask", lambda g: g.centered + g.turns("reward").mean(2), {}),
    ("estimator", "direction", "Check the sign", lambda g: -g.centered, {}),
    ("estimator", "direction", "Check the sign", lambda g: 0 * g.centered, {}),
    ("estimator", "learns_from_ties", "a tied group got", lambda g: g.rewards - 0.5, {}),
    ("estimator", "learns_from_ties", "a tied group got", lambda g: g.rewards - g.rewards.float().mean(1, True), {}),
    ("estimator", "learns_from_ties", "a group of one got", lambda g: g.centered if g.size > 1 else g.rewards, {}),
    ("estimator", "learns_from_ties", "Remove learns_from_ties", lambda g: g.centered, {"learns_from_ties": True}),
    ("estimator", "min_group_size", "Lower min", lambda g: g.centered, {"min_group_size": 3}),
    ("estimator", "min_group_size", "Raise min", lambda g: g.centered * (g.size > 2), {"min_group_size": 2}),
    ("shaper", "signature", r"\(groups, \*, options\)", lambda rewards, lengths: rewards, {}),
    ("shaper", "runs", "returned NoneType", lambda g: None, {}),
    ("shaper", "inputs_unchanged", "in place", centres_in_place, {}),
    ("shaper", "repeatable", "random", lambda g: g.rewards + torch.rand_like(g.rewards), {}),
    ("shaper", "declarations", "does not apply", lambda g: g.rewards, {"divides_by_std": True}),
    ("shaper", "ties", "all lengths", lambda g: g.rewards - g.lengths / g.lengths.std(1, False, True), {}),
    ("shaper", "small_groups", "out of range", lambda g: g.rewards - g.rewards.topk(2).values[:, 1:], {}),
    ("shaper", "extremes", "returned inf", lambda g: g.rewards.exp(), {}),
    ("shaper", "row_order", "no positions", mutes_the_first, {}),
    ("shaper", "other_groups", "dim=1", lambda g: g.rewards - g.lengths / g.lengths.mean(), {}),
    ("loss", "signature", "keyword-only", lambda tokens, clip=0.2: policy(tokens), {}),
    ("loss", "runs", "Do not reduce", lambda t: policy(t).mean(), {}),
    ("loss", "runs", "not finite", lambda t: t.log_probs.log(), {}),
    ("loss", "inputs_unchanged", "tokens.advantages in place", clamps_in_place, {}),
    ("loss", "repeatable", "random", lambda t: policy(t) * torch.rand_like(t.ratio), {}),
    ("loss", "declarations", r"declare\(entropy=True", lambda t: policy(t) - 0.1 * t.entropy, {}),
    ("loss", "declarations", r"declare\(reference=True", lambda t: (t.log_probs - t.ref_log_probs) ** 2, {}),
    ("loss", "declarations", "Remove reference=True", policy, {"reference": True}),
    ("loss", "declarations", r"declare\(teacher=True", lambda t: -t.teacher_log_probs * t.ratio, {}),
    ("loss", "declarations", "Remove ignores_advantages", policy, {"ignores_advantages": True}),
    ("loss", "follows_teacher", "sign", lambda t: t.teacher_log_probs * t.ratio, {"teacher": True}),
    ("loss", "extremes", "log-ratio is 100.*bounded_exp", lambda t: -t.advantages * t.log_ratio.exp(), {}),
    ("loss", "extremes", "ratio is exactly 1", lambda t: policy(t) + t.log_ratio.square().sqrt(), {}),
    ("loss", "extremes", "advantage is 0", lambda t: policy(t) / (t.advantages.abs().amax() * 1.0), {}),
    ("loss", "gradient", "do not detach", lambda t: policy(t).detach(), {}),
    ("loss", "finite_differences", "stops_gradient", cispo, {}),
    ("loss", "direction", "minus the objective", lambda t: -policy(t), {}),
    ("loss", "other_rows", "micro-batch split", lambda t: policy(t) * (t.entropy > t.entropy[t.mask].median()), {}),
    ("loss", "padding", "padded width", lambda t: -t.advantages * t.ratio.mean(1, keepdim=True), {}),
    ("loss", "reports", "Always report", reports_sometimes, {}),
    ("loss", "device", "device=", lambda t: policy(t) * 0.99 ** torch.arange(t.mask.shape[1]), {}),
    (
        "loss",
        "zero_at_zero_advantage",
        "Remove",
        lambda t: policy(t) + t.log_ratio**2,
        {"zero_at_zero_advantage": True},
    ),
    (
        *("loss", "zero_at_zero_advantage", "Remove"),
        lambda t: policy(t) + t.entropy.detach() - t.entropy,
        {"zero_at_zero_advantage": True, "entropy": True},
    ),
    ("sampler", "signature", r"\(prompt, draws, \*", lambda pool: pool.drawn, {}),
    ("sampler", "runs", "list of Draw", lambda p, draws: tuple(draws), {}),
    ("sampler", "runs", "draws nothing with G=1", lambda p, draws: draws[: p.group_size // 2], {}),
    ("sampler", "runs", "TypeError", lambda p, draws: draws if sum(r for _, r in p.results) < 9 else [], {}),
    ("sampler", "runs", "declare temperatures", lambda p, draws: [Draw(temperature=0.5) for _ in draws], {}),
    ("sampler", "inputs_unchanged", "prompt.messages", edits_the_prompt, {}),
    ("sampler", "repeatable", "prompt.seed", lambda p, ds: [Draw(seed=random.getrandbits(60)) for _ in ds], {}),
    ("sampler", "declarations", "history does not apply", lambda p, draws: draws, {"history": 1}),
    ("sampler", "ends", "when all are wrong", until_right, {}),
    ("sampler", "seeds", "share a seed", lambda p, draws: [Draw(seed=p.seed) for _ in draws], {}),
    ("sampler", "wordings", "Keep 0 for the original", lambda p, draws: reworded(p, draws, wording=0), {}),
    ("sampler", "wordings", "prompt.fits", lambda p, draws: reworded(p, draws, careful=False), {}),
    ("sampler", "wordings", "Remove anchored", lambda p, draws: draws, {"anchored": True}),
    ("sampler", "temperatures", "Remove temperatures", lambda p, draws: draws, {"temperatures": True}),
    ("sampler", "temperatures", "above 0", lambda p, ds: [Draw(temperature=0) for _ in ds], {"temperatures": True}),
    ("sampler", "group_factor", "group_factor=3", lambda p, draws: draws * 3, {}),
    ("sampler", "group_factor", "Lower group_factor", lambda p, draws: draws, {"group_factor": 2}),
    ("allocator", "signature", r"\(pool, \*", lambda prompt, draws: draws, {}),
    ("allocator", "runs", "whole number", lambda pool: once(pool, 1.0), {}),
    ("allocator", "runs", "within pool.budget", lambda pool: torch.ones_like(pool.drawn), {}),
    ("allocator", "inputs_unchanged", "pool.rewards", forgets_rewards, {}),
    (
        "allocator",
        "repeatable",
        "pool.history only",
        lambda p: once(p, random.randint(1, p.budget // len(p.drawn))),
        {},
    ),
    ("allocator", "declarations", "does not apply", lambda pool: once(pool, 1), {"group_factor": 2}),
    ("allocator", "no_starvation", "all are wrong", drops_the_unsolved, {"history": 1}),
    ("allocator", "history", "in place", lambda pool: once(pool, 1), {"history": 2}),
]


@pytest.mark.parametrize(
    ("kind", "name", "options"),  # tests/rewards has the rewards, which need examples
    [(p.kind, p.name, NEEDED.get(p.name, {})) for p in installed().all() if p.owner == BUILT_IN and p.kind != "reward"]
    + VARIANTS,
)
def test_every_built_in_conforms(kind, name, options):
    assert {"runs", "repeatable"} < set(check_plugin(kind, name, options=options))


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("kind", "check", "advice", "plugin", "traits"), WRONG, ids=[f"{k}-{c}" for k, c, *_ in WRONG])
def test_a_wrong_plugin_is_told_what_to_fix(kind, check, advice, plugin, traits):
    if kind == "allocator":
        kind, traits = "sampler", traits | {"allocates": True}
    declare(**traits)(plugin)
    with pytest.raises(PluginError, match=f"{re.escape(plugin.__name__)} fails `{check}`: .*{advice}"):
        check_plugin(kind, plugin)


@pytest.mark.parametrize(
    ("label", "kind", "name"),
    [
        ("estimator", "estimator", "zscore"),
        ("shaper", "shaper", "prospect"),
        ("loss", "loss", "ppo"),
        ("sampler", "sampler", "rephrase"),
        ("allocator", "sampler", "adaptive"),
    ],
)
def test_no_check_lacks_a_wrong_plugin(label, kind, name):
    assert set(check_plugin(kind, name)) == {check for of, check, *_ in WRONG if of == label}


def test_all_failures_come_in_one_error():
    with pytest.raises(PluginError, match=r"(?s)^2 problems:.*`direction`.*`learns_from_ties`"):
        check_plugin("estimator", lambda groups: -groups.rewards)


def test_what_is_right_but_unusual_passes():
    def sequence_ratio(tokens):
        mean = tokens.log_ratio.sum(1, keepdim=True) / tokens.mask.sum(1, keepdim=True).clamp(min=1)
        if tokens.mask.any():  # which the stand-in for a GPU cannot answer
            return -tokens.advantages * mean.clamp(max=10).exp()

    @declare(columns=("source",))
    def by_source(groups):
        return groups.centered * torch.as_tensor(groups.column("source") == "hard").add(1.0)

    assert "device" in check_plugin("loss", sequence_ratio)
    assert "finite_differences" not in check_plugin("loss", cispo, skip=["finite_differences"])
    assert check_plugin("estimator", ratings_only, rewards=[1, 3, 5])
    assert check_plugin("estimator", by_source, columns={"source": ["easy", "hard"]})
    assert check_plugin("sampler", lambda prompt, draws: reworded(prompt, draws))
    with torch.no_grad():
        assert check_plugin("loss", "ppo")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "estimators"}, "Did you mean estimator"),
        ({"plugin": "z_score"}, "Did you mean zscore"),
        ({"options": {"esp": 1}}, "options.esp is not an option"),
        ({"skip": ["tie"]}, "Did you mean ties"),
        ({"rewards": [1, 1]}, "two or more different"),
        ({"plugin": declare(columns="level")(lambda g: g.centered)}, r"pass columns=\{'level'"),
    ],
)
def test_a_wrong_call(arguments, message):
    with pytest.raises(ConfigError, match=message):
        check_plugin(**{"kind": "estimator", "plugin": "zscore"} | arguments)
