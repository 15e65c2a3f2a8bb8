# @package _global_
# GiGPO (arXiv 2505.10978): an agent's turn is also compared with the group's other turns from the same state.
defaults: [_base, _self_]
# Differs: the authors' scripts add a KL term, and a penalty for an invalid action, which belongs in your reward.
grpo:
  estimator: gigpo
  aggregation: token-mean
