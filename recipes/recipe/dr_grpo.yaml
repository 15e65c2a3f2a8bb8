# @package _global_
# Dr. GRPO (arXiv 2503.20783): no std, and the response budget as a constant divisor.
defaults: [_base, _self_]
# Differs: the authors' script takes 8 updates per rollout. papers/dr_grpo has their run.
grpo:
  estimator: dr_grpo
  aggregation: seq-mean-token-sum-norm
