# @package _global_
# This machine's GPU, in bfloat16, with neither vLLM nor flash-attn.
defaults: [_local, _self_]
actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: ${grpo_token_budget:8192,${data.max_prompt_length},${data.max_response_length}}
trainer:
  device: cuda
