# @package _global_
# Addition in four wordings, with a tiny model that has been taught to forget the carry. Offline.
defaults: [_toy, _self_]
data:
  train_files: ${grpo_toy:toy_math,train.parquet}
  val_files: ${grpo_toy:toy_math,val.parquet}
  max_response_length: 6
actor_rollout_ref:
  model:
    path: ${grpo_toy:toy_math,model}
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.toys.arithmetic
    name: score
