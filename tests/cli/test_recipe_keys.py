"""The keys that a recipe file sets inside verl's sections."""

import pytest
from omegaconf import OmegaConf
from support.rig import composed

from grpo_plugins import ConfigError
from grpo_plugins.core import recipe_files
from grpo_plugins.hosts.verl.checks.recipe_keys import unread_keys
from grpo_plugins.hosts.verl.launch import prepare_launch


@pytest.fixture(scope="module")
def runs():
    return {machine: composed(f"+machine={machine}", "+recipe=grpo") for machine in ("fsdp", "megatron")}


@pytest.fixture
def problems(tmp_path, runs):
    def of(text):
        (path := tmp_path / "mine.yaml").write_text(f"defaults: [grpo]\n{text}")
        return unread_keys(path, recipe_files.load_recipe(path), runs["fsdp"])

    return of


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: {batch_size: 8}", "data.train_batch_size"),
        ("trainer: {savefreq: 5}", "Did you mean trainer.save_freq"),
        ("trainer: {Save_Freq: 5}", "Did you mean trainer.save_freq"),
        ("actor_rollout_ref: {actor: {lr: 1.0e-6}}", "Did you mean actor_rollout_ref.actor.optim.lr"),
        ("actor_rollout_ref: {actor.optim.lr: 1.0e-6}", "`actor: {optim: {lr: ...}}`"),
        ("actor_rollout_ref: {model: {lora: {rnak: 8}}}", "Did you mean actor_rollout_ref.model.lora.rank"),
        ("actor_rollout_ref: {rollout: {engine_kwargs: {swap: 8}}}", "no setting"),
        ("actor_rollout_ref: {actor: {optim: }}", "actor_rollout_ref.actor.optim is empty"),
        ("actor_rollout_ref: {model: Qwen/Qwen3-4B}", "is a section"),
        ("data: {custom_cls: {path: mine.py}, shufle: false}", "Did you mean data.shuffle"),
    ],
)
def test_a_key_that_verl_would_ignore_is_refused(problems, text, message):
    assert [message in problem for problem in problems(text)] == [True]


def test_the_keys_that_verl_lets_a_user_add_are_taken(problems):
    text = """
        new_keys: [trainer.my_tag]
        trainer: {my_tag: a}
        data: {apply_chat_template_kwargs: {enable_thinking: false}, cache_dir: /scratch}
        algorithm: {gdpo_reward_keys: [a, b], rollout_correction: null}
        reward: {reward_kwargs: {max_resp_len: 8}, custom_reward_function: {reward_kwargs: {strict: true}}}
        ray_kwargs: {ray_init: {address: auto, runtime_env: {env_vars: {A: b}}}}
        actor_rollout_ref:
          model: {override_config: {attention_dropout: 0}}
          rollout: {engine_kwargs: {vllm: {compilation_config.level: 0}}, limit_images: 2}
          actor:
            fsdp_config: {mixed_precision: {param_dtype: bf16}}
            megatron: {override_transformer_config: {moe_router_dtype: fp32}}
    """
    assert problems(text.replace("\n        ", "\n")) == []


def test_every_built_in_file_passes_on_both_engines(runs):
    for group in recipe_files.GROUPS:
        for name in recipe_files.members(group):
            content = recipe_files.load_named(group, name)
            assert unread_keys(name, content, runs["megatron" if name == "megatron" else "fsdp"]) == []


def test_verls_whole_config_passes(runs):
    for config in runs.values():
        assert unread_keys("verl", config, config) == []
    stock = composed()
    assert set(recipe_files.VERL_SECTIONS) == {key for key in stock if OmegaConf.is_dict(stock[key])}


def test_check_refuses_them_all_at_once(tmp_path):
    (tmp_path / "mine.yaml").write_text("grpo: {}\ndata: {batch_size: 8}\ntrainer: {savefreq: 5}")
    with pytest.raises(ConfigError, match="2 problems"):
        prepare_launch(str(tmp_path / "mine.yaml"), [], tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("actor_rollout_ref: {actor: {qat: {enable: true}}}", "actor.qat. Did you mean .*megatron.qat"),
        ("actor_rollout_ref: {rollout: {quantization: fp8}}", "rollout.quantization is a section"),
        ("transfer_queue: {metrics: {enabled: true}}", "no setting transfer_queue.metrics"),
    ],
)
def test_a_file_with_a_key_that_verl_has_retired_is_told_so(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(f"defaults: [grpo]\n{text}")
    with pytest.raises(ConfigError, match=message):
        prepare_launch(str(tmp_path / "mine.yaml"), [], tmp_path / "out")
