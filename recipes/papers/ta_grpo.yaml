# @package _global_
# TA-GRPO: Qwen3-1.7B on MATH, with three rephrasings of 8 responses each.
defaults: [{/task: math}, {/recipe: ta_grpo}, _self_]
# The KL, batch and epochs are second-hand figures for the paper's first version. The rest is from the authors' scripts.
grpo:
  kl: k3
  options:
    k3: {beta: 0.01}
data:
  train_batch_size: 128
  max_prompt_length: 512
  max_response_length: 3072
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B
  actor:
    optim: {lr: 1.0e-6, lr_scheduler_type: cosine, lr_warmup_steps_ratio: 0.1}
trainer:
  total_epochs: 3
