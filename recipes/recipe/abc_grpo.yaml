# @package _global_
# ABC-GRPO (arXiv 2601.03895): the ratio is bounded in all four quadrants, over four updates per rollout.
defaults: [_base, _self_]
grpo:
  loss: abc
  aggregation: token-mean
  updates_per_rollout: 4
