# @package _global_
# ScaleRL (arXiv 2510.13786): CISPO against the sampler, no tied groups, and solved prompts retired.
defaults: [_base, _self_]
# The paper compares upper clips of 4, 5 and 8, and finds little difference. The cap of 5 is TRL's choice.
# Differs: a retired prompt comes back after four turns. The paper trains up to 8 steps off-policy, and
# grpo.trainer=colocate_async is the nearest to that.
# Left out: the float32 LM head, and the forced end of thinking.
grpo:
  samplers: [retire_solved]
  shapers: [drop_ties]
  estimator: dr_grpo
  advantage_shapers: [whiten]
  loss: clipped_weight
  aggregation: prompt-mean
  options:
    clipped_weight: {clip_high: 4.0, against: sampler}
actor_rollout_ref:
  rollout:
    n: 16
