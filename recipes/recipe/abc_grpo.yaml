# @package _global_
# ABC-GRPO (arXiv 2601.03895): the ratio is bounded in all four quadrants, over four updates per rollout.
defaults: [_base, _self_]
# Differs: the paper writes an advantage with no std and a mean per response. This follows the authors' settings for
# TRL, which divide by the std and leave the aggregation at TRL's default. papers/abc_grpo has their run.
grpo:
  loss: abc
  aggregation: token-mean
  updates_per_rollout: 4
