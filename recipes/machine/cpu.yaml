# @package _global_
# This machine's CPU, in float32. trainer.n_gpus_per_node is the number of ranks.
defaults: [_local, _self_]
hydra:
  job:
    env_set:
      VERL_PLATFORM: cpu
      TQ_NUM_THREADS: "1"
      # The workers share one import of these modules. With an empty value each imports its own, as on a GPU.
      GRPO_PLUGINS_SHARED_IMPORTS: verl.trainer.main_ppo grpo_plugins.hosts.verl.trainer
ray_kwargs:
  ray_init:
    runtime_env:
      # The workers of a running cluster do not inherit the launcher's variables.
      env_vars: {VERL_PLATFORM: cpu, TQ_NUM_THREADS: "1"}
actor_rollout_ref:
  model:
    enable_gradient_checkpointing: false
    # verl's kernels are written in Triton.
    use_fused_kernels: false
  actor:
    ppo_max_token_len_per_gpu: ${grpo_token_budget:1024,${data.max_prompt_length},${data.max_response_length}}
    fsdp_config:
      mixed_precision: {param_dtype: fp32}
      use_torch_compile: false
  ref:
    fsdp_config:
      mixed_precision: {param_dtype: fp32}
      use_torch_compile: false
  rollout:
    dtype: float32
trainer:
  device: cpu
