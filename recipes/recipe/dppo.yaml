# @package _global_
# DPPO (arXiv 2602.04879): a token is held back by how far its probability has moved, not by its ratio.
defaults: [_base, _self_]
# This follows the authors' example in verl: a threshold of 0.15 with no cap, no std, and a sum over tokens.
# Differs: that example draws 16 responses and takes 8 updates per rollout.
# The distance is measured from the sampler, as the authors advise. verl's dppo_tv measures it from the old policy.
grpo:
  estimator: dr_grpo
  loss: divergence_mask
  aggregation: seq-mean-token-sum-norm
  updates_per_rollout: 4
