import json

import pytest
from omegaconf import OmegaConf

from grpo_plugins import ConfigError, Method
from grpo_plugins.core.config import MethodConfig
from grpo_plugins.core.recipe_files import load_recipe, recipe_names
from grpo_plugins.core.registry import BUILT_IN, installed


def test_the_base_recipe_holds_every_key_and_built_in_option_at_its_default():
    base = OmegaConf.to_container(load_recipe("grpo").grpo)
    built_in = [plugin for plugin in installed().all() if plugin.owner == BUILT_IN and plugin.options.model_fields]
    built_in = [plugin for plugin in built_in if plugin.kind != "reward"]  # whose options go with the data
    assert base.pop("options") == {plugin.name: json.loads(plugin.options().model_dump_json()) for plugin in built_in}
    assert base == MethodConfig().model_dump(exclude={"options"})


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_loads(name):
    assert Method.from_recipe(name).parts.estimator is not None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"estimater": "zscore"}, "grpo.estimater is not an option. Did you mean estimator"),
        ({"options": {"abc": {"eps5": 0.1}}}, "grpo.options.abc.eps5 is not an option. Did you mean eps"),
        ({"options": {"abd": {}}}, "grpo.options.abd names no plugin. Did you mean abc"),
        ({"options": {"ppo": {"clip_low": 1.5}}}, "grpo.options.ppo.clip_low=1.5: .* less than or equal to 1"),
        ({"options": {"ppo": {"clip_high": float("nan")}}}, "clip_high=nan"),
        ({"options": {"ppo": {"clip_high": False}}}, "expected a number"),
        ({"options": {"zscore": {"std": "unbiased"}}}, "'sample', 'population'"),
        ({"aggregation": "mean"}, "token-mean"),
        ({"updates_per_rollout": 0}, "updates_per_rollout=0"),
        ({"dynamic_sampling": {"rounds": 3}}, "grpo.dynamic_sampling.rounds is not an option"),
        ({"length_normalizer": 100}, "has no effect"),
        ({"shapers": ["overlong", "overlong"]}, "twice"),
        ({"loss": "ABC", "kl": "k4"}, "(?s)2 problems.*Did you mean abc.*'k4'"),
        ({"estimator": "dual_anchor", "dynamic_sampling": {}}, "drops tied groups"),
        ({"samplers": ["rephrase"], "rollout_weight_cap": 2}, "ratio across two prompts"),
        ({"samplers": ["rephrase", "multi_temperature"]}, "own_temperature=true"),
    ],
)
def test_bad_config_names_the_key(config, message):
    with pytest.raises(ConfigError, match=message):
        Method.from_config(config)


def test_one_scoring_temperature_implies_the_cap():
    config = {"samplers": ["multi_temperature"]}
    assert Method.from_config(config).rollout_weight_cap == 2
    assert Method.from_config(config | {"rollout_weight_cap": 5}).rollout_weight_cap == 5
    own = {"options": {"multi_temperature": {"own_temperature": True}}}
    assert Method.from_config(config | own).rollout_weight_cap is None


def test_a_recipe_file_extends_a_built_in_one(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("\ufeffdefaults: [abc_grpo]\r\ngrpo:\r\n  options: {abc: {eps3: 0.1}}\r\n")
    assert Method.from_recipe(path).parts.loss.options == {"eps1": 0.2, "eps2": 0.2, "eps3": 0.1, "eps4": 0.2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grpo: [", "Cannot read"),
        ("- a", "must be a mapping"),
        ("", "no `grpo:` block"),
        ("defaults: [dapoo]", "mean dapo"),
    ],
)
def test_a_bad_recipe_file(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Method.from_recipe(tmp_path / "mine.yaml")
