# @package _global_
# On-policy distillation: each token's advantage is log pi_teacher - log pi_old. It needs a teacher, and no reward.
defaults: [_base, _self_]
# The mean over tokens and the groups of one are those of verl's example. That also sets a clamp of 10.
grpo:
  loss: distill
  aggregation: token-mean
  options:
    distill: {with_reward: false}
actor_rollout_ref:
  rollout:
    n: 1
