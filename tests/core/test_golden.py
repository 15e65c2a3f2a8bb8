"""Values from the papers' formulas and from their authors' code. Each case names its source."""

import json
from pathlib import Path

import pytest
import torch

from grpo_plugins import Method


def cases(name, kind=None):
    found = json.loads((Path(__file__).parents[1] / "golden" / f"{name}.json").read_text())
    return pytest.mark.parametrize("case", [c for c in found if c.get("kind") == kind], ids=lambda c: c["name"])


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_close(got, expected, case):
    torch.testing.assert_close(got, tensor(expected), atol=case["atol"], rtol=0)


def run_loss(case, **config):
    params, inputs = case["params"], {name: tensor(values) for name, values in case["inputs"].items()}
    shared = {key: params.get(key) for key in ("aggregation", "length_normalizer", "rollout_weight_cap")}
    inputs["log_probs"].requires_grad_()
    loss, metrics = Method.from_config(shared | config).loss(**inputs)
    return loss, torch.autograd.grad(loss, inputs["log_probs"])[0], metrics


@cases("abc_loss")
def test_abc(case):
    options = {name: case["params"][name] for name in ("eps1", "eps2", "eps3", "eps4")}
    loss, gradient, metrics = run_loss(case, loss="abc", options={"abc": options})
    assert_close(loss, case["expected"]["loss"], case)
    assert_close(gradient, case["expected"]["grad"], case)
    tokens = tensor(case["inputs"]["mask"]).sum().item()
    for quadrant, count in case["expected"]["clipped_tokens"].items():
        assert metrics[f"grpo/clip_{quadrant}"] == pytest.approx(count / tokens)


@cases("mdp_kl")
def test_mdp_loss(case):
    params = case["params"]
    kl, names = ("kl_by_sign", ("beta_pos", "beta_neg")) if params["asymmetric"] else ("k3", ("beta",))
    options = {kl: {name: params[name] for name in names}}
    options["ppo"] = {name: params[name] for name in ("clip_low", "clip_high")}
    for prefix, selected in (("", kl), ("policy_", None)):
        loss, gradient, _ = run_loss(case, kl=selected, options=options)
        assert_close(loss, case["expected"][f"{prefix}loss"], case)
        assert_close(gradient, case["expected"][f"{prefix}grad"], case)


@pytest.mark.parametrize("scale", ["paper", "code"])
@cases("mdp_advantages")
def test_mdp_advantages(case, scale):
    options, rewards = dict(case["params"]), tensor(case["inputs"]["rewards"])
    counts = tensor(case["inputs"]["constraint_counts"])[:, None].expand_as(rewards)
    if not options.pop("rewards_normalized"):
        rewards = rewards / counts
    method = Method.from_config({"estimator": "dual_anchor", "options": {"dual_anchor": options | {"scale": scale}}})
    groups = torch.arange(len(rewards)).repeat_interleave(rewards.shape[1])
    advantages = method.advantages(rewards.flatten(), groups, columns={"n_constraints": counts.flatten()})
    assert_close(advantages.view_as(rewards), case[f"expected_{scale}_scale"]["advantages"], case)


@cases("std_identity", "group")
def test_std_identity(case):
    rewards, scores, expected = case["inputs"]["rewards"], tensor(case["inputs"]["scores"]), case["expected"]
    methods = {
        "grpo": Method.from_config({"options": {"zscore": {"std": "population", "eps": 0}}}),
        "dr_grpo": Method.from_recipe("dr_grpo"),
    }
    for name, method in methods.items():
        estimate = method.estimate(rewards, [0] * len(rewards))
        assert_close(estimate.advantages, expected[f"{name}_advantages"], case)
        assert_close(estimate.advantages @ scores / len(rewards), expected[f"{name}_update"], case)
        assert estimate.metrics["grpo/group_std"] == pytest.approx(expected["sigma"])
        assert estimate.metrics["grpo/tied_share"] == (not expected["dapo_keeps"])
