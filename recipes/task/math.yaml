# @package _global_
# Prepared math problems, scored on the last boxed answer. Needs the math extra.
defaults: [_prepared, _self_]
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.rewards.scores
    name: math_score
