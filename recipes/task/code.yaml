# @package _global_
# Prepared programming problems, scored on the share of unit tests passed. Needs bubblewrap.
defaults: [_prepared, _self_]
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.rewards.scores
    name: code
