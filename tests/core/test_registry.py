import subprocess
import sys

import pytest
import torch
from support.plugins import estimator_source, install, registry_with

from grpo_plugins import ConfigError, Method, PluginError, declare
from grpo_plugins.api.traits import traits_of
from grpo_plugins.core.registry import Registry


@pytest.fixture
def discover(tmp_path, monkeypatch):
    def with_sources(**sources):
        for name, source in sources.items():
            install(tmp_path, name.replace("_", "-"), source)
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        return Registry.discover()

    return with_sources


def test_a_third_party_estimator_is_found_by_name(discover):
    registry = discover(their_package=estimator_source("mean_scaled"))
    method = Method.from_config({"estimator": "mean_scaled", "options": {"mean_scaled": {"eps": 0}}}, registry=registry)
    assert method.advantages([0, 0, 0, 1], "aaaa").tolist() == [-1, -1, -1, 3]
    assert registry.get("estimator", "mean_scaled").owner == "their-package"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("raise SystemExit('no licence')", "no licence"),
        (estimator_source("mean_scaled", hook="grpo_estimator"), "'grpo_estimator'. Did you mean grpo_estimators"),
        (estimator_source("mean_scaled").replace("@hookimpl", ""), "@hookimpl"),
    ],
)
def test_a_broken_plugin_fails_only_what_may_need_it(discover, source, cause):
    registry = discover(their_package=source)
    with pytest.raises(PluginError, match=f"their-package.*{cause}"):
        Method.from_config({"estimator": "mean_scaled"}, registry=registry)
    assert Method.from_recipe("grpo", registry=registry).advantages([0, 1], "aa")[1] > 0


def test_two_owners_of_a_name_are_both_named(discover):
    registry = discover(first_owner=estimator_source("shared"), second_owner=estimator_source("shared"))
    with pytest.raises(PluginError, match=r"(first-owner and second-owner|second-owner and first-owner)"):
        Method.from_config({"estimator": "shared"}, registry=registry)


def test_a_plugin_may_not_shadow_the_host(discover):
    registry = discover(their_package=estimator_source("rloo"))
    with pytest.raises(PluginError, match="their-package and the host"):
        Method.from_config({"estimator": "rloo"}, registry=registry, host_names={"estimator": ["rloo"]})


def test_an_unknown_name_lists_near_matches():
    with pytest.raises(ConfigError, match=r"grpo.estimator: Unknown estimator 'z_score'. Did you mean zscore\?"):
        Method.from_config({"estimator": "z_score"})


def test_a_plugin_that_breaks_its_contract_is_named():
    def flat(groups):
        return groups.centered.flatten()

    def unguarded(groups):
        return groups.centered / groups.sample_std

    def reduced(tokens):
        return tokens.ratio.mean()

    registry, zeros = registry_with(estimators=[flat, unguarded], losses=[reduced]), torch.zeros(1, 2)
    with pytest.raises(PluginError, match=r"flat must return a tensor of shape \[1, 2\]"):
        Method.from_config({"estimator": "flat"}, registry=registry).advantages([0, 1], "aa")
    with pytest.raises(PluginError, match="unguarded returned nan for row 2"):
        Method.from_config({"estimator": "unguarded"}, registry=registry).advantages([0, 1, 1, 1], "aabb")
    with pytest.raises(PluginError, match="reduced must return one value per token"):
        Method.from_config({"loss": "reduced"}, registry=registry).loss(zeros, zeros, zeros, zeros + 1)
    with pytest.raises(PluginError, match="Did you mean columns"):
        declare(column="x")


@pytest.mark.parametrize(
    ("hook", "key", "traits", "refused"),
    [
        ("estimators", "estimator", {"entropy": True}, "entropy"),
        ("losses", "loss", {"min_group_size": 2}, "min_group_size"),
        ("shapers", "shapers", {"divides_by_std": False}, "divides_by_std"),
        ("samplers", "samplers", {"history": 2}, "history"),
        ("samplers", "samplers", {"chooses": True, "group_factor": 2}, "group_factor"),
    ],
)
def test_a_trait_of_another_kind_is_refused(hook, key, traits, refused):
    @declare(**traits)
    def mine(record): ...

    config = {key: ["mine"] if key == hook else "mine"}
    with pytest.raises(PluginError, match=f"@declare of mine, {refused} does not apply"):
        Method.from_config(config, registry=registry_with(**{hook: [mine]}))


@pytest.mark.parametrize(
    ("kind", "name", "trait", "value"),
    [
        ("loss", "ppo", "plain_ppo", True),
        ("loss", "k3", "k3_beta", 0.5),
        ("loss", "sapo", "gate_temperatures", {"tau_pos": "positive"}),
        ("shaper", "overlong", "penalizes_overlong", True),
        ("shaper", "mask_truncated", "masks_truncated", True),
    ],
)
def test_a_formulas_usual_name_implies_its_traits(kind, name, trait, value):
    plugin = declare(implements=name)(lambda record: None)
    assert getattr(traits_of(kind, plugin, {"beta": 0.5, "tau_pos": 1.0}), trait) == value


def test_samplers_run_by_their_form_however_they_are_listed_and_only_one_may_allocate():
    parts = Method.from_config({"samplers": ["multi_temperature", "adaptive", "mopps", "retire_solved"]}).parts
    assert [part.name for part in parts.samplers] == ["mopps", "retire_solved", "adaptive", "multi_temperature"]

    @declare(allocates=True)
    def even(pool): ...

    with pytest.raises(ConfigError, match="adaptive and even both decide the group sizes"):
        Method.from_config({"samplers": ["adaptive", "even"]}, registry=registry_with(samplers=[even]))


def test_the_core_imports_no_host():
    code = "import sys, grpo_plugins; grpo_plugins.Method.from_recipe('mdp_grpo'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"verl", "ray", "transformers"} & set(modules)
