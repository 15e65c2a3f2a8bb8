# @package _global_
# DAPO (arXiv 2503.14476): clip-higher, a mean over tokens, the overlong penalty and dynamic sampling.
defaults: [_base, _self_]
# Differs: the paper takes 16 updates from a batch of 512 prompts. Its rewards are +1 and -1, so on rewards of 1 and 0
# the length penalty here is twice as strong. papers/dapo has its run.
grpo:
  shapers: [overlong]
  aggregation: token-mean
  dynamic_sampling: {metric: acc, max_rounds: 10}
  # Clip-higher acts only off-policy.
  updates_per_rollout: 4
  options:
    ppo: {clip_high: 0.28}
actor_rollout_ref:
  rollout:
    n: 16
