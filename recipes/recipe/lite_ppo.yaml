# @package _global_
# Lite PPO (arXiv 2508.08221): the group's mean, the whole batch's std, and a mean over tokens.
defaults: [_base, _self_]
# Differs: the paper samples at a temperature and top-p of 0.99, and top-k 100.
grpo:
  aggregation: token-mean
  options:
    zscore: {std: batch}
