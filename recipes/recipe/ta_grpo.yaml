# @package _global_
# TA-GRPO (arXiv 2601.22478): one pooled group over the question and three rephrasings, scored on the original.
defaults: [_base, _self_]
# Differs: the authors' released code scores each response on its own wording, which is
# grpo.options.rephrase.anchor=false. Their script also has a KL term and two updates, as papers/ta_grpo does.
grpo:
  samplers: [rephrase]
  aggregation: token-mean
