# @package _global_
# DAPO (arXiv 2503.14476): clip-higher, a mean over tokens, the overlong penalty and dynamic sampling.
defaults: [_base, _self_]
grpo:
  shapers: [overlong]
  aggregation: token-mean
  dynamic_sampling: {metric: acc, max_rounds: 10}
  # Clip-higher acts only off-policy. The paper takes 16 updates from a batch of 512 prompts.
  updates_per_rollout: 4
  options:
    ppo: {clip_high: 0.28}
actor_rollout_ref:
  rollout:
    n: 16
