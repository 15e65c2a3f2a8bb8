# @package _global_
# Prepared prompts, graded by a model behind an OpenAI-compatible endpoint. Needs the judge extra.
defaults: [_prepared, _self_]
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.rewards.scores
    name: judge
