# @package _global_
# GDPO (arXiv 2601.05242): each of several rewards is z-scored on its own, and the sum is whitened.
defaults: [_base, _self_]
# Name two or more parts of your reward, as in grpo.options.decoupled.rewards=[acc,format].
# Differs: the authors' script for verl draws 4 responses, takes 4 updates per rollout, and whitens over tokens, which
# is grpo.options.whiten.over=tokens.
grpo:
  estimator: decoupled
  advantage_shapers: [whiten]
  aggregation: token-mean
