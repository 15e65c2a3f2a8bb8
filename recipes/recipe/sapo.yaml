# @package _global_
# SAPO (arXiv 2511.20347): a smooth gate in the place of the clip, over four updates.
defaults: [_base, _self_]
# The temperatures and the four updates follow verl's example, which takes its temperatures from the paper.
grpo:
  loss: soft_gate
  updates_per_rollout: 4
