# @package _global_
# GRPO (arXiv 2402.03300): z-scores, PPO's clip with no dual clip, a mean per response. No KL.
defaults: [_base, _self_]
# Differs: the paper has a KL term of 0.04 and 64 responses per question. papers/grpo has both.
