# @package _global_
# GSPO (arXiv 2507.18071): one ratio per response, clipped to [1 - 3e-4, 1 + 4e-4], over four updates.
defaults: [_base, _self_]
# The band and the four updates are those of the paper's section 5.1. The group size is ours.
grpo:
  loss: sequence_clip
  updates_per_rollout: 4
