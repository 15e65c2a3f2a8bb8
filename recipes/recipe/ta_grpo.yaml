# @package _global_
# TA-GRPO (arXiv 2601.22478): one pooled group over the question and three rephrasings, scored on the original.
defaults: [_base, _self_]
grpo:
  samplers: [rephrase]
  aggregation: token-mean
