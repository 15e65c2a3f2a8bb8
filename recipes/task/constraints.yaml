# @package _global_
# Prepared prompts with checkable instructions, scored on the fraction met. Needs the constraints extra.
defaults: [_prepared, _self_]
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.rewards.scores
    name: constraint_score
