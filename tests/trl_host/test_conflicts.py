"""What the TRL adapter refuses, and that it names the cause."""

import importlib
import importlib.metadata

import pytest
from support import host_case
from support.models import TINY
from support.trl_runs import build, changed, config, data, load_policy, starts_low
from transformers import MixtralConfig, MixtralForCausalLM

import grpo_plugins.hosts.trl as adapter
from grpo_plugins import ConfigError, Method
from grpo_plugins.hosts.trl.conflicts import Conflicts

VLLM = {"use_vllm": True, "vllm_importance_sampling_correction": False}
OWN_TEMPERATURE = {"samplers": ["multi_temperature"], "options": {"multi_temperature": {"own_temperature": True}}}
REFUSED = [
    ("grpo", {"loss_type": "cispo"}, "loss_type='cispo'"),
    ("abc_grpo", {"loss_type": "grpo"}, "loss_type"),
    ("grpo", {"scale_rewards": "none"}, "scale_rewards"),
    ("dr_grpo", {"scale_rewards": "batch"}, "scale_rewards"),
    ("grpo", {"multi_objective_aggregation": "normalize_then_sum"}, "multi_objective_aggregation"),
    ("grpo", {"mask_truncated_completions": True}, "mask_truncated"),
    ("grpo", {"epsilon": 0.3}, "grpo.options.ppo"),
    ("abc_grpo", {"epsilon_high": 0.28}, "grpo.options.abc"),
    ("grpo", {"delta": 3.0}, "delta"),
    ("grpo", {"beta": 0.04}, "grpo.kl=k3"),
    ("mdp_grpo", {"beta": 0.01}, "grpo.options.kl_by_sign"),
    ("grpo", {"sync_ref_model": True}, "sync_ref_model"),
    ("grpo", {"importance_sampling_level": "sequence"}, "importance_sampling_level"),
    ("grpo", {"top_entropy_quantile": 0.2}, "top_entropy_quantile"),
    ("grpo", {"off_policy_mask_threshold": 0.5}, "off_policy_mask_threshold"),
    ("grpo", {"neftune_noise_alpha": 5.0}, "neftune_noise_alpha"),
    ("grpo", {"use_adaptive_entropy": True}, "use_adaptive_entropy"),
    ("dapo", {"steps_per_generation": 2}, "makes it 4"),
    ("grpo", {"generation_batch_size": 32}, "generation_batch_size=32"),
    ("ta_grpo", {"num_generations": 8}, "multiple of a prompt's 32 responses"),
    ("grpo", {"max_completion_length": None}, "max_completion_length=None"),
    ("grpo", {"temperature": 0.0}, "temperature"),
    ("grpo", {"generation_kwargs": {"temperature": 0.5}}, "generation_kwargs..temperature"),
    ("grpo", {"use_transformers_continuous_batching": True}, "continuous_batching"),
    ("grpo", {"use_vllm": True}, "vllm_importance_sampling_correction"),
    ("mdp_grpo", VLLM | {"vllm_mode": "server"}, "colocate"),
    ("dapo", {"shuffle_dataset": False}, "shuffle_dataset"),
    ("ta_grpo", {"remove_unused_columns": True}, "remove_unused_columns"),
    ("dapo", {"gradient_accumulation_steps": 4}, "32 rows, but one rollout takes 64"),
    ("dapo", {"given": {"train_dataset": data().to_iterable_dataset()}}, "not IterableDataset"),
    ("grpo", {"given": {"train_dataset": data().rename_column("rephrasings", "images")}}, "images"),
    ("ta_grpo", {"given": {"train_dataset": data().map(lambda row: {"rephrasings": []})}}, "usable rephrasing"),
    ("grpo", {"given": {"tools": [print]}}, "tools"),
    ("grpo", {"given": {"rollout_func": print}}, "rollout_func"),
    ("grpo", {"given": {"environment_factory": dict}}, "environment_factory"),
    ("adaptive_grpo", {}, "The sampler adaptive"),
    (Method.from_config(OWN_TEMPERATURE), {}, "cannot have own_temperature"),
    (Method.from_recipe("grpo", response_budget=99), {}, "response_budget=99"),
    (changed("abc_grpo", updates_per_rollout=1), {}, "plain GRPO"),
    (changed("grpo", trainer="colocate_async"), {}, "grpo.trainer"),
    (changed("grpo", estimator="pass_at_k"), {}, "too few to compare"),
    ({"loss": "abc"}, {}, "not dict"),
    ("gpro", {}, "Did you mean grpo"),
]
AGREEING = [
    ("dapo", {"epsilon_high": 0.28, "steps_per_generation": 4}),
    ("dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": False}),
    ("mdp_grpo", VLLM | {"sync_ref_model": True, "top_p": 0.9}),
    ("ta_grpo", VLLM | {"vllm_mode": "server"}),
]


@pytest.mark.parametrize(("method", "settings", "named"), REFUSED, ids=[named for *_, named in REFUSED])
def test_refused_before_the_model_loads(folder, method, settings, named):
    settings = dict(settings)
    given = {"train_dataset": data()} | settings.pop("given", {})
    with pytest.raises(ConfigError, match=named):
        adapter.GRPOTrainer("no/model", starts_low, config(folder, **settings), method=method, **given)


def test_every_conflict_is_in_one_error(folder):
    with pytest.raises(ConfigError, match=r"(?s)3 problems.*scale_rewards.*epsilon.*beta"):
        build(folder, beta=0.1, epsilon=0.1, scale_rewards="batch")


@pytest.mark.parametrize(("recipe", "settings"), AGREEING)
def test_settings_that_agree_pass(folder, recipe, settings):
    args = config(folder, **settings)
    method = Method.from_recipe(recipe, response_budget=args.max_completion_length)
    assert Conflicts(method, args, {"train_dataset": data()}).all() == []


def test_a_load_balancing_loss_is_refused(folder):
    def moe():
        model = MixtralForCausalLM(MixtralConfig(**TINY, num_local_experts=2))
        return {"model": model, "processing_class": host_case.tokenizer()}

    with pytest.raises(ConfigError, match="router_aux_loss_coef=0"):
        build(folder, given=moe())
    assert not build(folder, given=moe(), router_aux_loss_coef=0).aux_loss_enabled


def test_the_callers_settings_are_left_alone(folder, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("defaults: [mdp_grpo]\ngrpo: {updates_per_rollout: 2}\ndata: {seed: 3}\n")
    args, method = config(folder), Method.from_recipe("dapo")
    trainers = [
        adapter.GRPOTrainer(load_policy(folder), starts_low, args, data(), method=each)
        for each in (method, tmp_path / "mine.yaml")
    ]
    assert [trainer.args.steps_per_generation for trainer in trainers] == [4, 2]
    assert (args.steps_per_generation, args.beta, method.response_budget) == (1, 0, None)
    assert "settings for verl: data" in capsys.readouterr().out


def test_another_trl_version_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.22.0")
    with pytest.raises(ConfigError, match=r"trl 1\.22\.0 is installed.*trl 1\.21\.0"):
        importlib.reload(adapter)


def test_a_recipe_with_sources_is_refused(folder, tmp_path):
    (tmp_path / "mix.yaml").write_text("defaults: [grpo, _self_]\nsources: {a: {files: a.parquet, reward: math}}")
    with pytest.raises(ConfigError, match="`sources`, which only verl reads"):
        build(folder, str(tmp_path / "mix.yaml"))
