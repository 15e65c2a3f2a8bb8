"""A saving must switch itself off, with a reason, wherever it would change the result."""

import pytest
from support.rig import composed

from grpo_plugins.hosts.verl.checks.preflight import checked_method
from grpo_plugins.hosts.verl.learner.savings import find_savings

A, M, C = "actor_rollout_ref.actor", "actor_rollout_ref.model", "algorithm.rollout_correction"
OWN_TEMPERATURE = "grpo.samplers=[multi_temperature] grpo.options.multi_temperature.own_temperature=true"
REBATCHING = "dead_rows old_pass shared_prompts"
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
GEMMA_2 = {"model_type": "gemma2", "final_logit_softcapping": 30.0}
EVERYTHING = "dead_rows old_pass lean_head shared_prompts"


def savings(line, **model):
    config = composed("+recipe=grpo", *line.split())
    return find_savings(config, checked_method(config), {"model_type": "llama", "attention_dropout": 0.0} | model)


@pytest.mark.parametrize(
    ("line", "model", "off", "reason"),
    [
        ("", {}, "", ""),
        ("grpo.loss=abc grpo.updates_per_rollout=4 grpo.rollout_weight_cap=2", {"classifier_dropout": 0.1}, "", ""),
        ("", {"model_type": "qwen3_moe", "num_experts": 8}, "", ""),
        ("grpo.skip_dead_work=false", {}, EVERYTHING, "skip_dead_work=false"),
        ("grpo.kl=k3", {}, "dead_rows", "k3 is a KL term"),
        (f"{A}.use_kl_loss=true", {}, "dead_rows", "verl's KL loss"),
        (f"{A}.entropy_coeff=0.01", {}, "dead_rows", "entropy bonus"),
        ("grpo.loss=kl_cov", {}, "dead_rows", "kl_cov"),
        ("grpo.estimator=rloo", {}, "dead_rows", "rloo"),
        (f"{M}.mtp.enable=true {M}.mtp.enable_train=true", {}, "dead_rows", "MTP"),
        (f"{C}.rollout_is=token", {}, "old_pass", "rollout correction"),
        (f"{C}.rollout_is=token {C}.rollout_is_batch_normalize=true", {}, "dead_rows old_pass", "over the batch"),
        (f"{A}.ppo_epochs=2", {}, "old_pass", "later epochs"),
        ("", {"attention_dropout": 0.1}, REBATCHING, "attention_dropout=0.1"),
        ("", {"model_type": "gpt2", "resid_pdrop": 0.1}, EVERYTHING, "resid_pdrop"),
        ("model_engine=megatron", {}, "shared_prompts", "FSDP"),
        ("model_engine=megatron", {"model_type": "gemma2"}, "lean_head shared_prompts", "gemma2"),
        (f"model_engine=megatron {M}.mtp.enable=true", {}, "lean_head shared_prompts", "mtp.enable"),
        ("model_engine=megatron", {"num_experts": 8}, REBATCHING, "auxiliary loss"),
        ("", {"model_type": "cohere"}, "lean_head shared_prompts", "cohere"),
        ("", {"model_type": "gemma2", "attn_logit_softcapping": 50.0}, "shared_prompts", "caps its attention"),
        ("", {"model_type": "qwen3_5"}, "shared_prompts", "recurrent layers"),
        (f"{A}.ulysses_sequence_parallel_size=2", {}, "lean_head shared_prompts", "sequence parallelism"),
        (f"{A}.fsdp_config.batch_invariant=true", {}, "lean_head shared_prompts", "batch_invariant"),
        (f"{M}.lora_rank=8", {}, "", ""),
        (f"{M}.lora_rank=8 {M}.target_modules=[q_proj,lm_head]", {}, "lean_head shared_prompts", "LoRA"),
        (f"{A}.fsdp_config.full_determinism=true", {}, "shared_prompts", "full_determinism"),
        ("", {"rope_parameters": {"rope_type": "longrope"}}, REBATCHING, "longrope"),
        ("", {"rope_scaling": {"type": "longrope"}}, REBATCHING, "longrope"),
        ("", {"rope_parameters": DYNAMIC, "max_position_embeddings": 1024}, "", ""),
        ("", {"rope_parameters": DYNAMIC, "max_position_embeddings": 1023}, REBATCHING, "RoPE"),
        ("", {"text_config": {"rope_parameters": {"full": DYNAMIC}}}, REBATCHING, "dynamic"),
        ("", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "", ""),
        ("", {"sliding_window": 1023}, "shared_prompts", "sliding window"),
        ("", {"sliding_window": 1024}, "", ""),
        (f"+{M}.override_config.attn_implementation=flash_attention_3", {}, "shared_prompts", "flash_attention_3"),
        (f"{OWN_TEMPERATURE} {M}.use_fused_kernels=true", {}, "", ""),
    ],
)
def test_which_savings_apply(line, model, off, reason):
    found = savings(line, **model)
    assert [name for name in EVERYTHING.split() if not getattr(found, name).on] == off.split()
    if off:
        assert reason in "\n".join(found.lines())


def test_a_loss_that_declares_nothing_keeps_every_row(monkeypatch):
    monkeypatch.setattr("grpo_plugins.losses.ppo.grpo_traits", {})
    assert savings("").dead_rows.reasons == ["ppo lacks zero_at_zero_advantage"]


@pytest.mark.parametrize(
    ("line", "model", "reason"),
    [
        ("model_engine=megatron", {}, None),
        (f"{A}.ulysses_sequence_parallel_size=2 {M}.lora_rank=8", {}, None),
        (OWN_TEMPERATURE, {}, None),  # our head runs
        ("", GEMMA_2, None),
        ("grpo.skip_dead_work=false", GEMMA_2, "final_logit_softcapping"),
        ("", {"model_type": "gemma4", "text_config": GEMMA_2}, "final_logit_softcapping"),
        ("", {"model_type": "granite", "logits_scaling": 8}, "logits_scaling"),
        ("", {"model_type": "phi"}, "bias"),
        (f"{M}.lora_rank=8 {M}.target_modules=[q_proj,lm_head]", {}, "LoRA"),
        (f"{OWN_TEMPERATURE} model_engine=megatron", {"model_type": "olmo2"}, "one temperature"),
        (f"{A}.fsdp_config.batch_invariant=true", {}, "batch_invariant"),
        ("trainer.device=cpu grpo.skip_dead_work=false", {}, "need a GPU"),
    ],
)
def test_verls_fused_kernels_stay_on_unless_they_would_run_and_be_wrong(line, model, reason):
    found = savings(line, **model)
    assert found.fused_kernels.on == (reason is None)
    assert reason is None or reason in found.lines()[-1]


@pytest.mark.parametrize(
    ("line", "on"),
    [
        ("grpo.kl=k3", True),
        (f"{A}.use_kl_loss=true {A}.ppo_epochs=2", True),
        ("grpo.kl=weighted_k3", False),
        (f"grpo.kl=k3 {C}.rollout_is=token", False),
        ("grpo.kl=k3 grpo.loss=kl_cov", False),
    ],
)
def test_under_a_kl_term_a_dead_row_needs_no_old_log_probs_unless_something_reads_them(line, on):
    found = savings(line)
    assert found.old_pass_of_dead_rows.on == on
    assert "grpo.kl_row_share=0.25 would save about 3" in found.lines()[-1]
