# @package _global_
# The `megatron` machine, with a private Ray and the transformers rollout.
defaults: [megatron, _local, _self_]
hydra:
  job:
    env_set:
      VERL_PLATFORM: cpu
      TQ_NUM_THREADS: "1"
      GRPO_PLUGINS_SHARED_IMPORTS: verl.trainer.ppo.v1 verl.workers.engine_workers
actor_rollout_ref:
  model:
    external_lib: engines.megatron_cpu
    use_fused_kernels: false
  actor:
    strategy: megatron
    checkpoint:
      save_contents: [model, optimizer, extra]
  rollout:
    dtype: float32
trainer:
  # Under the name `cpu`, the product allows only the engine that it ships for it, FSDP2.
  device: cpu:0
