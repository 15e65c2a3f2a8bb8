# @package _global_
# RL-ZVP (arXiv 2509.21880): tied groups get an advantage per token from its entropy.
defaults: [_base, _self_]
# The clip, the mean over tokens and the updates are those of the paper's appendix C. The group size is that of its
# 1.7B run; its 8B run has 16. Its batch is 512 prompts, so that each update has 32.
grpo:
  shapers: [mark_ties]
  loss: entropy_on_ties
  aggregation: token-mean
  updates_per_rollout: 16
  options:
    entropy_on_ties: {clip_high: 0.28}
