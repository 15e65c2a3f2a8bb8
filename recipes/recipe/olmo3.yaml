# @package _global_
# OLMo 3 (arXiv 2512.13961): no std, clip-higher, a capped sampler weight and dynamic sampling.
defaults: [_base, _self_]
# This follows the authors' script for the 7B Think model.
# Differs: their reward for a right answer is 10. With no std, a reward of 1 gives a tenth of their gradient. Adam
# evens that out, but the gradient's clip then acts later.
# Left out: updating the sampler's weights in mid-response. grpo.trainer=colocate_async is the nearest to that.
grpo:
  estimator: dr_grpo
  aggregation: token-mean
  rollout_weight_cap: 2.0
  dynamic_sampling: {metric: reward, max_rounds: 10}
  options:
    ppo: {clip_high: 0.272}
