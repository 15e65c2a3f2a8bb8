# @package _global_
# DeepSeek-V3.2 (arXiv 2512.02556): no std, a mask on stale negative responses, and a KL weighted by the ratio.
defaults: [_base, _self_]
# Left out: replaying the sampler's expert routes and its top-p mask. The paper gives no threshold and no KL weight,
# so those are the values that TRL suggests. The clip, the group size and the number of updates are ours.
grpo:
  estimator: dr_grpo
  corrections: [off_policy_mask]
  kl: weighted_k3
  updates_per_rollout: 4
