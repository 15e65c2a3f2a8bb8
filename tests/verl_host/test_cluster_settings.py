"""What is refused before GPUs are booked: sizes that do not fit, and settings that verl would ignore."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from support.models import random_model
from support.settings import assert_advice_works, configured
from transformers import AutoConfig
from verl.models.transformers.dense_common import forward_with_torch_backend
from verl.utils.config import omega_conf_to_dataclass

from grpo_plugins import ConfigError
from grpo_plugins.hosts.verl import checks
from grpo_plugins.hosts.verl.before_ray import BeforeRay
from grpo_plugins.hosts.verl.checks.engines import architecture
from grpo_plugins.hosts.verl.checks.machine import start_problems
from grpo_plugins.hosts.verl.checks.nodes import _too_few_gpus, _unfit_gpu_nodes
from grpo_plugins.hosts.verl.checks.preflight import checked_settings
from grpo_plugins.hosts.verl.checks.sizes import data_parallel_ranks, megatron_warm_up, shape_problems

A, M, R = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))
FSDP, MEGATRON = "+machine=fsdp +recipe=grpo", "+machine=megatron +recipe=grpo"
TP, PP, VPP, CP, EP, ETP = (
    f"{A}.megatron.{kind}_parallel_size"
    for kind in ("tensor_model", "pipeline_model", "virtual_pipeline_model", "context", "expert_model", "expert_tensor")
)
SEEDED_SGLANG = f"+{R}.engine_kwargs.sglang.enable_deterministic_inference=true"
UNSCALED_SGLANG = "+ray_kwargs.ray_init.runtime_env.env_vars.SGLANG_RETURN_ORIGINAL_LOGPROB=true"
SEPARATE = "grpo.trainer=separate_async"
LENDING = f"{SEPARATE} trainer.v1.separate_async.hybrid_rollout.enable_switch=true"
SHAPE = {"num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28, "max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        (f"{FSDP} {R}.name=sglang trainer.nnodes=8", 64),
        (f"{FSDP} {R}.name=sglang {R}.top_p=0.9", 8),
        (f"{FSDP} {R}.name=sglang {LENDING} trainer.v1.sampler.max_off_policy_threshold=null", 8),
        (f"{FSDP} grpo.trainer=colocate_async {R}.n=64", 8),
        (f"{FSDP} {R}.name=sglang grpo.rollout_weight_cap=2", 8),
        (f"{FSDP} {R}.name=sglang {R}.full_determinism=true {SEEDED_SGLANG}", 8),
        (f"{FSDP} trainer.nnodes=2 {R}.tensor_model_parallel_size=16 {A}.ulysses_sequence_parallel_size=4", 4),
        (f"{FSDP} reward_model.enable=false reward_model.reward_manager=naive {A}.grad_clip=1.0", 8),
        (f"{MEGATRON} trainer.nnodes=4 {TP}=2 {PP}=2 {VPP}=2 {CP}=2 {A}.ppo_max_token_len_per_gpu=512", 4),
        (f"{MEGATRON} {M}.lora.rank=8 {M}.lora.dropout=0.05 {A}.optim.betas=[0.9,0.95]", 8),
    ],
)
def test_sound_settings_are_accepted(line, ranks):
    config = configured(line)
    checked_settings(config)
    assert data_parallel_ranks(config) == ranks


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FSDP} grpo.trainer=colocate_async {R}.ray_actor_max_concurrency=1024", "up to 16384 requests in flight"),
        (f"{FSDP} trainer.nnodes=0", "greater than or equal to 1"),
        (f"{MEGATRON} {TP}=two", "valid integer"),
        (f"{FSDP} {R}.tensor_model_parallel_size=3", r"must divide trainer.n_gpus_per_node \(8\)"),
        (f"{FSDP} trainer.nnodes=3 {R}.tensor_model_parallel_size=16", r"must divide trainer.nnodes x .* \(24\)"),
        (f"{FSDP} trainer.nnodes=3 {R}.tensor_model_parallel_size=12", "whole nodes"),
        (f"{FSDP} {SEPARATE} {R}.n_gpus_per_node=6 {R}.tensor_model_parallel_size=4", r"n_gpus_per_node \(6\)"),
        (f"{FSDP} {A}.ulysses_sequence_parallel_size=3", "ulysses_sequence_parallel_size=3 must divide"),
        (f"{FSDP} {A}.fsdp_config.fsdp_size=3", "fsdp_size=3 must divide"),
        (f"{MEGATRON} {TP}=4 {PP}=4", f"{TP}=4 x {PP}=4 must divide"),
        (f"{MEGATRON} {TP}=2 {EP}=8", f"{EP}=8 x {TP}=2 must divide"),
        (f"{FSDP} {A}.ppo_max_token_len_per_gpu=1000", "len_per_gpu=1024`"),
        (f"{FSDP} grpo.kl=k3 actor_rollout_ref.ref.log_prob_max_token_len_per_gpu=600", "ref.log_prob_max_token"),
        (f"{FSDP} {A}.fsdp_config.fsdp_size=all data.train_max_samples=all", "2 problems"),
        (f"{FSDP} data.max_prompt_length=1k", "max_prompt_length=1k"),
        # The engines
        (f"{FSDP} {A}.strategy=megatron", "does not go with model_engine=dp"),
        (f"{FSDP} {R}.log_prob_use_dynamic_bsz=false", "to equal"),
        (f"{FSDP} {R}.temperature=0.001", "from 0.01 to 2, not at 0.001"),
        (f"{FSDP} grpo.samplers=[multi_temperature] grpo.options.multi_temperature.temperatures=[1,2.5]", "not at 2.5"),
        (f"{FSDP} {R}.val_kwargs.top_p=0", "top_p=0: .*greater than 0"),
        (f"{FSDP} {R}.top_k=0.9", "valid integer"),
        (f"{FSDP} grpo.rollout_weight_cap=2 {R}.logprobs_mode=raw_logprobs", "logprobs_mode=processed_logprobs"),
        (f"{FSDP} {SEPARATE} {M}.lora_rank=8", "from the initial model for the whole run"),
        (f"{MEGATRON} {SEPARATE} {M}.lora.rank=8 {R}.name=sglang", "from the initial model for the whole run"),
        (f"{FSDP} {M}.lora_rank=1024", "up to rank 512"),
        (f"{FSDP} {R}.name=sglang {LENDING}", "would wait for them for good"),
        (f"{FSDP} {R}.name=sglang {SEEDED_SGLANG}", "responses are equal"),
        (f"{FSDP} {R}.name=sglang {R}.full_determinism=true", "ignores the seeds"),
        (f"{FSDP} {R}.name=sglang grpo.rollout_weight_cap=2 {R}.top_p=0.9", "before top-p and top-k"),
        (f"{FSDP} {R}.name=sglang algorithm.rollout_correction.rollout_is=token {R}.top_k=50", "before top-p"),
        (f"{FSDP} {R}.name=sglang grpo.rollout_weight_cap=2 {UNSCALED_SGLANG}", "before the temperature"),
        (f"{FSDP} {A}.ulysses_sequence_parallel_size=2 +{M}.override_config.attn_implementation=sdpa", "own slice"),
        (f"{MEGATRON} {A}.megatron.dynamic_context_parallel=true", "not supported"),
        # What verl would ignore
        (f"{FSDP} custom_reward_function.path=mine.py", "`reward.custom_reward_function.path=mine.py`"),
        (f"{FSDP} reward_model.reward_manager=dapo", "`reward.reward_manager.name=dapo`"),
        (f"{FSDP} {A}.grad_clip=0.5", f"`{A}.optim.clip_grad=0.5"),
        (f"{FSDP} data.reward_fn_key=source", "Name the column data_source"),
        (f"{FSDP} data.filter_overlong_prompts=true {R}.prompt_length=256", "and then stops at one over"),
        (f"{FSDP} {R}.val_kwargs.do_sample=true", "temperature is above 0, and it is 0"),
        (f"{FSDP} +{R}.repetition_penalty=1.1", "always sends 1"),
        (f"{FSDP} {M}.lora.rank=8", f"On fsdp2, add `{M}.lora_rank=8"),
        (f"{FSDP} {M}.lora_rank=8 {M}.lora.dropout=0.05", "Only its Megatron engine"),
        (f"{FSDP} {M}.lora_rank=8 {M}.lora.lora_plus_ratio=16", "lora_plus_ratio=16. Only its Megatron engine"),
        (f"{FSDP} +task=math reward.preset=math_verify", "ignore reward.preset=math_verify"),
        (f"{FSDP} actor_rollout_ref.ref.use_remove_padding=false", f"`{M}.use_remove_padding=false`"),
        (f"{FSDP} {M}.lora_adapter_path=adapter", "the adapter's rank"),
        (f"{MEGATRON} {M}.lora_rank=8", f"On megatron, add `{M}.lora.rank=8"),
        (f"{MEGATRON} {M}.lora.rank=8 {M}.lora_alpha=16", f"`{M}.lora.alpha=16"),
        (f"model_engine=megatron +recipe=grpo {A}.optim.betas=[0.9,0.95]", "adam_beta2"),
        (f"{MEGATRON} {A}.megatron.use_remove_padding=false", f"`{M}.use_remove_padding=false`"),
        (f"{MEGATRON} {M}.enable_gradient_checkpointing=false", "recompute_"),
        (f"{MEGATRON} grpo.kl=k3 actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2", "process groups"),
    ],
)
def test_refusals_say_what_to_change(line, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        checked_settings(configured(line))
    assert_advice_works(line, refusal.value, lambda line: checked_settings(configured(line)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{MEGATRON} {TP}=4 {PP}=2 {VPP}=7 {R}.tensor_model_parallel_size=4", None),
        (f"{MEGATRON} {PP}=8 +{A}.megatron.override_transformer_config.num_layers_in_last_pipeline_stage=7", None),
        (f"{FSDP} {R}.tensor_model_parallel_size=8", "28 attention heads"),
        (f"{MEGATRON} {TP}=8", "28 attention heads"),
        (f"{MEGATRON} {PP}=8", "the model's layers (28)"),
        (f"{MEGATRON} {EP}=2", "the model's experts"),
        (f"{FSDP} data.max_response_length=4096", "responses would be cut short"),
        (f"{FSDP} {R}.max_model_len=1000", "between 1024"),
    ],
)
def test_sizes_against_the_model(line, message):
    problems = list(shape_problems(configured(line), SHAPE))
    assert [message in problem for problem in problems] == [True] * bool(message)


@pytest.mark.parametrize(
    ("line", "shape", "message"),
    [
        (f"{MEGATRON} {TP}=2", {"vocab_size": 50257}, "the model's vocabulary (50257)"),
        (f"{MEGATRON} {TP}=4", {"vocab_size": 32002}, "the model's vocabulary (32002)"),
        (f"{MEGATRON} {TP}=4", {"intermediate_size": 1002}, "feed-forward layers (1002)"),
        (f"{MEGATRON} {TP}=4 {ETP}=2", {"num_experts": 8, "moe_intermediate_size": 1002}, None),
        (f"{MEGATRON} {PP}=2", {"vocab_size": 50257}, None),
        (f"{FSDP} {R}.tensor_model_parallel_size=2", {"vocab_size": 50257}, None),
    ],
)
def test_tensor_parallelism_on_megatron_splits_more_than_the_heads(line, shape, message):
    problems = shape_problems(configured(line), SHAPE | shape)
    assert [message in problem for problem in problems] == ([True] if message else [])


def test_packing_is_refused_for_a_model_whose_rows_would_run_into_each_other():
    model, tokens = random_model("lfm2", layer_types=["conv", "full_attention"]), torch.arange(2, 10)[None]
    packed = model(tokens, position_ids=torch.arange(4).repeat(1, 2), use_cache=False).logits[:, 4:]
    assert (packed - model(tokens[:, 4:]).logits).abs().max() > 0.1
    shape = model.config.to_dict()
    assert "use_remove_padding=false" in architecture(configured(FSDP), shape)[0]
    assert not architecture(configured(f"{FSDP} {M}.use_remove_padding=false"), shape)

    qwen3_5 = AutoConfig.for_model("qwen3_5").get_text_config().to_dict()
    assert not architecture(configured(FSDP), qwen3_5)
    assert "causal-conv1d" in architecture(configured("+machine=fsdp"), qwen3_5)[0]  # a drop-in name
    assert architecture(configured(FSDP), qwen3_5 | {"architectures": ["Qwen3_5ForCausalLM"]})


def test_a_rule_that_was_read_from_an_engines_source_can_be_skipped_by_name():
    line = f"{FSDP} {R}.temperature=3 {M}.lora_rank=1024"
    with pytest.raises(
        ConfigError, match=r"(?s)`skip_checks.vllm_temperature=true`.*`skip_checks.vllm_lora_rank=true`"
    ):
        checked_settings(configured(line))
    checked_settings(configured(f"{line} skip_checks.vllm_temperature=true skip_checks.vllm_lora_rank=true"))
    sources = "".join(path.read_text() for path in Path(checks.__file__).parent.glob("*.py"))
    assert set(re.findall(r"@skippable\ndef (\w+)", sources)) == set(configured(FSDP).skip_checks)


def test_megatron_cannot_warm_up_for_the_whole_run():
    config = configured(f"{MEGATRON} {A}.optim.lr_warmup_steps=20")
    assert [len(megatron_warm_up(config, steps)) for steps in (20, 21)] == [1, 0]


def test_a_drop_in_is_refused_fused_kernels_for_a_model_whose_log_probs_they_change():
    model, tokens = random_model("gemma2", final_logit_softcapping=1.0), torch.arange(2, 10)[None]
    true = model(tokens).logits.log_softmax(-1)[0, :-1].gather(1, tokens[0, 1:, None])[:, 0]
    fused = forward_with_torch_backend(model, tokens, return_dict=True).log_probs[0, :-1]
    assert (true - fused).abs().max() > 0.1
    shape = model.config.to_dict()
    assert not architecture(configured(FSDP), shape)
    assert "final_logit_softcapping" in architecture(configured("+machine=fsdp"), shape)[0]
    assert "Gemma-2" in architecture(configured(MEGATRON), shape)[0]


def test_a_recipes_optimiser_means_the_same_on_megatron():
    line = f"{MEGATRON} +{A}.optim.lr_scheduler_type=cosine {A}.optim.betas=[0.9,0.95]"
    optimiser = omega_conf_to_dataclass(configured(line).actor_rollout_ref.actor.optim)
    assert optimiser.lr_decay_style == "cosine"
    assert optimiser.override_optimizer_config == {"adam_beta1": 0.9, "adam_beta2": 0.95}
    with pytest.raises(Exception, match="lr_decay_style=linear"):
        omega_conf_to_dataclass(configured(f"{line} {A}.optim.lr_decay_style=linear").actor_rollout_ref.actor.optim)


@pytest.mark.parametrize(
    ("address", "gpus", "flags", "message"),
    [
        ("127.0.0.1:6379", 0, "", None),
        ("http://127.0.0.1:8265", 0, "", "ray job submit"),
        ("", 0, "", "or use +machine=cpu"),
        ("", 8, "trainer.nnodes=2", "trainer.nnodes=1 trainer.n_gpus_per_node=8"),
        ("", 8, "", "grpo-plugins[vllm]"),
        ("", 8, f"{SEPARATE} {R}.n_gpus_per_node=2", "trainer.n_gpus_per_node=6"),
    ],
)
def test_what_starting_needs_of_this_machine(monkeypatch, tmp_path, address, gpus, flags, message):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr("ray._private.services.find_bootstrap_address", lambda _: "127.0.0.1:1")  # long since ended
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    config = configured(f"{FSDP} {flags}")
    assert [message in problem for problem in start_problems(config, tmp_path)] == [True] * bool(message)
    assert "Ray deletes" in next(start_problems(config, tmp_path / "working_dir_files/_ray_pkg_1/runs"))


@pytest.mark.parametrize(("version", "refused"), [("0.33.1", True), ("0.34.0rc1", False), ("0.35.0+cu130", False)])
def test_a_vllm_that_would_hang_is_refused_on_this_machine(monkeypatch, tmp_path, capsys, version, refused):
    (tmp_path / "vllm.py").touch()
    (tmp_path / "vllm-0.dist-info").mkdir()
    (tmp_path / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}")
    monkeypatch.syspath_prepend(tmp_path)
    config = configured("+machine=fsdp algorithm.adv_estimator=zscore ++ray_kwargs.ray_init.address=local")
    with pytest.raises(SystemExit) if refused else contextlib.nullcontext():
        BeforeRay().on_job_start(config)
    assert ("vLLM is 0.33.1 on this machine" in capsys.readouterr().err) == refused


def test_every_gpu_node_needs_a_new_vllm_and_what_sends_the_weights():
    fit = {"vllm": "0.34.0", "absent_module": None}
    nodes = {"a": fit, "b": fit | {"vllm": "0.24.0"}, "c": fit | {"absent_module": "cupy"}}
    cupy, vllm = _unfit_gpu_nodes(configured(f"{FSDP} {SEPARATE}"), nodes)
    assert "cupy, which is not installed on the node c" in cupy
    assert "vLLM is 0.24.0 on the node b" in vllm


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        ("", 4),
        ("trainer.n_gpus_per_node=4", 4),
        (SEPARATE, 3),
        (f"{SEPARATE} reward.reward_model.enable_resource_pool=true reward.reward_model.nnodes=1", 2),
        (f"{SEPARATE} {R}.nnodes=4 trainer.n_gpus_per_node=4", 4),
    ],
)
def test_of_a_slurm_job_the_learner_gets_the_nodes_that_other_pools_leave(flags, nodes):
    config = configured(f"{FSDP} trainer.nnodes=${{grpo_nodes_left:4,8}} {flags}")
    assert config.trainer.nnodes == nodes
    assert not list(_too_few_gpus(config, {"all": {"gpus": 32}}))
    assert bool(list(_too_few_gpus(config, {"all": {"gpus": 24}}))) == (SEPARATE in flags)
