# @package _global_
# For agents: each turn's return to go, less the group's mean return. The divisor is constant, as in Dr. GRPO.
defaults: [_base, _self_]
grpo:
  estimator: turn_return
  aggregation: seq-mean-token-sum-norm
