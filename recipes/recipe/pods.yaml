# @package _global_
# PODS (arXiv 2504.13818): draws 32 responses, and trains on the 8 whose rewards differ most.
defaults: [_base, _self_]
# Differs: the authors' main runs keep the same quarter of larger groups, 16 of 64 or 32 of 128.
grpo:
  shapers: [max_variance]
actor_rollout_ref:
  rollout:
    n: 32
