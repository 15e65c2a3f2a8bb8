# @package _global_
# GRPO (arXiv 2402.03300): z-scores, PPO's clip with no dual clip, a mean per response. No KL.
defaults: [_base, _self_]
