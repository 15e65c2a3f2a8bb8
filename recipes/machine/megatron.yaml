# @package _global_
# Nodes of 8 GPUs: Megatron through Megatron-Bridge, and a vLLM rollout. Set trainer.nnodes.
defaults:
  - _cluster
  - override /model_engine: megatron
  - _self_
actor_rollout_ref:
  actor:
    # Half of FSDP's, since without its fused kernels this engine holds float32 logits for prompt tokens too.
    ppo_max_token_len_per_gpu: ${grpo_token_budget:8192,${data.max_prompt_length},${data.max_response_length}}
    optim:
      _target_: grpo_plugins.hosts.verl.megatron_optimizer.OptimizerConfig
    megatron:
      tensor_model_parallel_size: ${oc.select:sizing.tensor_parallel,1}
      # Data parallelism does not shard the weights or their gradients, so they must make room for the rollout.
      param_offload: true
      optimizer_offload: true
      override_transformer_config:
        recompute_granularity: full
        recompute_method: uniform
        recompute_num_layers: 1
