# @package _global_
# CISPO (arXiv 2506.13585): the importance weight is capped, so that every token keeps a gradient.
defaults: [_base, _self_]
# Differs: the paper takes 16 updates per rollout, and has DAPO's dynamic sampling and length penalty. It gives no cap;
# 1.2 is that of verl's example.
grpo:
  loss: clipped_weight
  aggregation: token-mean
  updates_per_rollout: 4
