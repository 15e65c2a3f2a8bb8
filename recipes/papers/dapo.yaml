# @package _global_
# DAPO's run: Qwen2.5-32B on DAPO-Math-17k, with 16 updates from each batch of 512 prompts.
defaults: [{/task: math}, {/recipe: dapo}, _self_]
grpo:
  updates_per_rollout: 16
  options:
    # The authors' script has this dual clip; their paper does not mention it.
    ppo: {dual_clip: 10.0}
    # The paper's rewards are +1 and -1. On the math task's 1 and 0, half the penalty gives the same advantages.
    overlong: {buffer: 4096, factor: 0.5}
sizing:
  nodes: 4
  tensor_parallel: 8
  offload: true
  # No hf_model: FSDP's first rank would write 65 GB while the others wait.
  save_contents: [model, optimizer, extra]
data:
  train_batch_size: 512
  max_prompt_length: 2048
  max_response_length: 20480
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-32B
  actor:
    ppo_max_token_len_per_gpu: ${grpo_token_budget:16384,${data.max_prompt_length},${data.max_response_length}}
    # The warm-up is the paper's. The script has 10.
    optim: {lr: 1.0e-6, lr_warmup_steps: 20, weight_decay: 0.1}
  rollout:
    val_kwargs: {n: 32, do_sample: true, temperature: 1.0, top_p: 0.7}
trainer:
  # The script's limit: one pass over the published file, which holds each problem 100 times, at 1,536 prompts a round.
  total_training_steps: 1166
