"""A recipe added to the scripts that people have, composed by Hydra itself."""

import pyarrow
import pyarrow.parquet
import pytest
from hydra import compose, initialize_config_dir, initialize_config_module
from omegaconf import OmegaConf
from support.models import random_model, save_setup
from support.scripts import ORDINARY
from support.settings import advice_in

from grpo_plugins import ConfigError
from grpo_plugins.hosts.verl.checks.preflight import Review
from grpo_plugins.hosts.verl.launch import prepare_launch, validate_as_verl
from grpo_plugins.hosts.verl.run.folder import describe_run

A, M, R = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))
# The settings below are those of verl's example scripts that bear on the method, the sizes or the engines.
ON_GPUS = f"""
    algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False trainer.critic_warmup=0 trainer.n_gpus_per_node=8
    data.train_batch_size=512 data.max_prompt_length=2048 data.max_response_length=8192 {M}.use_remove_padding=True
    {A}.ppo_mini_batch_size=128 {A}.use_dynamic_bsz=True {A}.ppo_max_token_len_per_gpu=20480 {A}.entropy_coeff=0
    {R}.name=vllm {R}.tensor_model_parallel_size=2 {R}.n=16 {R}.log_prob_use_dynamic_bsz=True
"""
DAPO = f"""
    {A}.use_kl_loss=False {A}.kl_loss_coef=0.0 algorithm.kl_ctrl.kl_coef=0.0 {A}.loss_agg_mode=token-mean
    {A}.clip_ratio_low=0.2 {A}.clip_ratio_high=0.28 {A}.clip_ratio_c=10.0 {A}.grad_clip=1.0 data.truncation=left
    algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc
    algorithm.filter_groups.max_num_gen_batches=10
    ++data.gen_batch_size=1536 {A}.ulysses_sequence_parallel_size=2
    {R}.val_kwargs.do_sample=True {R}.val_kwargs.temperature=1.0 {R}.val_kwargs.top_p=0.7
"""
GSPO = f"""
    {A}.policy_loss.loss_mode=gspo {A}.loss_agg_mode=seq-mean-token-mean {A}.use_kl_loss=False
    {A}.clip_ratio_low=3e-4 {A}.clip_ratio_high=4e-4 {A}.clip_ratio_c=10.0
"""
MIXTURE_OF_EXPERTS = f"""
    model_engine=megatron {A}.megatron.tensor_model_parallel_size=2 {A}.megatron.expert_model_parallel_size=8
    {A}.megatron.expert_tensor_parallel_size=1 actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2
    +{A}.megatron.override_transformer_config.recompute_granularity=full {R}.val_kwargs.temperature=1.0
"""
CISPO = f"""
    {A}.policy_loss.loss_mode=cispo {A}.clip_ratio_low=10 {A}.clip_ratio_high=0.2
    {A}.use_kl_loss=True {A}.kl_loss_coef=0.001 {A}.kl_loss_type=low_var_kl {M}.enable_gradient_checkpointing=True
"""
SAPO = f"{A}.policy_loss.loss_mode=sapo {A}.tau_pos=1.0 {A}.tau_neg=1.05 {A}.strategy=fsdp2 {A}.use_kl_loss=False"


def overlong(section):
    settings = {"enable": True, "len": 4096, "penalty_factor": 1.0, "log": False}
    flags = [f"+{section}.reward_kwargs.overlong_buffer_cfg.{key}={value}" for key, value in settings.items()]
    return f"{' '.join(flags)} +{section}.reward_kwargs.max_resp_len=8192"


# The recipe, the script, and how many problems it has.
SCRIPTS = {
    "gspo": ("gspo", GSPO, 1),  # verl's gspo has no dual clip either
    "gspo on Megatron": ("gspo", f"{GSPO} {MIXTURE_OF_EXPERTS}", 1),
    "cispo": ("cispo", CISPO, 0),
    "sapo": ("sapo", SAPO, 0),
    "sapo, another tau": ("sapo", f"{SAPO} {A}.tau_neg=1.2", 1),
    "dapo": ("dapo", f"{DAPO} reward.reward_manager.name=dapo {overlong('reward')}", 3),
    "dapo, old reward keys": ("dapo", f"{DAPO} reward_model.reward_manager=dapo {overlong('reward_model')}", 4),
}


def reviewed(*flags):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return Review(compose("ppo_trainer", list(flags), return_hydra_config=True))


@pytest.mark.parametrize(("recipe", "script", "count"), SCRIPTS.values(), ids=SCRIPTS)
def test_verls_examples_need_one_round_of_advice_at_most(recipe, script, count):
    flags = [*ON_GPUS.split(), *script.split(), f"+recipe={recipe}"]
    problems = reviewed(*flags).problems
    assert len(problems) == count, problems
    choices = [[words for words in advice_in(problem) if "skip_checks" not in words[0]] for problem in problems]
    # Follow the recipe everywhere, or keep the script's way wherever that is offered.
    for pasted in {tuple(word for advice in choices for word in advice[choice]) for choice in (0, -1)}:
        review = reviewed(*flags, *pasted)
        assert review.problems == []
        validate_as_verl(review.config)


def test_what_a_recipe_changes_is_said_and_config_yaml_shows_what_is_in_force(tmp_path):
    review = reviewed(*ON_GPUS.split(), "+recipe=grpo", f"run_dir={tmp_path}")
    assert review.changes[1:] == [
        f"  {R}.ray_actor_max_concurrency: 1024 -> 1000000",
        f"  {A}.loss_agg_mode: token-mean -> seq-mean-token-mean",
        f"  {A}.clip_ratio_c: 3.0 -> inf",
    ]
    describe_run(OmegaConf.masked_copy(review.config, [key for key in review.config if key != "hydra"]), review.method)
    actor = OmegaConf.load(tmp_path / "config.yaml").actor_rollout_ref.actor
    assert (actor.loss_agg_mode, actor.clip_ratio_c) == ("seq-mean-token-mean", float("inf"))

    changes = "\n".join(reviewed("+papers=dapo", "+machine=fsdp", "sizing.nodes=2").changes)
    for change in ("train_batch_size: 1024 -> 512", "clip_ratio_high: 0.2 -> 0.28", "grpo.shapers: adds [overlong]"):
        assert change in changes


def test_a_recipe_may_not_silently_beat_the_users_own_config(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: [pkg://verl.trainer.config]}\ndefaults: [ppo_trainer, _self_]\n"
        "actor_rollout_ref: {actor: {use_kl_loss: true}, rollout: {n: 16}}"
    )
    with initialize_config_dir(str(tmp_path), version_base=None):
        problems = Review(compose("mine", ["+recipe=grpo"], return_hydra_config=True)).problems
        advice = [word for problem in problems for word in advice_in(problem)[0]]
        assert advice == [f"{A}.use_kl_loss=true", f"{R}.n=16"]
        assert Review(compose("mine", ["+recipe=grpo", *advice], return_hydra_config=True)).problems == []


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setup")
    files = save_setup(folder, random_model())
    row = {"prompt": [{"role": "user", "content": "x"}], "data_source": "openai/gsm8k"}
    rows = pyarrow.Table.from_pylist([row | {"reward_model": {"ground_truth": "1"}}] * 16)
    pyarrow.parquet.write_table(rows, folder / "data.parquet")
    lengths = ["data.max_prompt_length=16", "data.max_response_length=16"]
    return [*ORDINARY, f"{R}.name=vllm", f"{R}.tensor_model_parallel_size=2", *files, *lengths]


def test_check_puts_no_machine_under_a_gpu_scripts_flags(script, tmp_path):
    launch = prepare_launch("abc_grpo", [*script, "+recipe=abc_grpo"], tmp_path)
    assert not [argument for argument in launch.arguments if "machine=" in argument or "task=" in argument]
    assert (launch.config.trainer.device, launch.config.actor_rollout_ref.actor.strategy) == ("cuda", "fsdp")
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*clip_ratio_high.*verl rejects the settings"):
        prepare_launch(
            "abc_grpo", [*script, f"{A}.clip_ratio_high=0.3", f"{A}.ppo_micro_batch_size_per_gpu=null"], tmp_path
        )


def test_a_script_may_leave_the_batching_to_verls_defaults(script, tmp_path):
    flags = [flag for flag in script if "use_dynamic_bsz" not in flag and "micro_batch_size" not in flag]
    assert not [argument for argument in prepare_launch("grpo", flags, tmp_path).arguments if "machine=" in argument]


@pytest.mark.parametrize("own_file", [False, True])
def test_the_users_own_config_groups_are_found(script, tmp_path, own_file):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/lab.yaml").write_text("# @package _global_\ntrainer: {project_name: lab}")
    (tmp_path / "mine.yaml").write_text("defaults: [abc_grpo]")
    recipe = str(tmp_path / "mine.yaml") if own_file else "abc_grpo"
    launch = prepare_launch(recipe, [*script, f"hydra.searchpath=[file://{tmp_path}]", "+site=lab"], tmp_path / "out")
    assert launch.config.trainer.project_name == "lab"
    assert f"  {A}.policy_loss.loss_mode: vanilla -> abc" in launch.changes
