# @package _global_
# One to four formatting instructions per prompt, with a tiny model that follows few of them. Offline.
defaults: [_toy, _self_]
data:
  train_files: ${grpo_toy:toy_constraints,train.parquet}
  val_files: ${grpo_toy:toy_constraints,val.parquet}
  max_response_length: 12
actor_rollout_ref:
  model:
    path: ${grpo_toy:toy_constraints,model}
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.rewards.scores
    name: constraint_score
