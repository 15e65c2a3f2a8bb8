# @package _global_
# MDP-GRPO (arXiv 2606.06058): several temperatures, a goal anchor, prospect shaping and a KL by the advantage's sign.
defaults: [_base, _self_]
# This follows the authors' code, at the group size for which it lists temperatures. Their main results use 8.
# Differs: the goal anchor's scale is 1 / (2 sqrt(constraints)). grpo.options.dual_anchor.scale=code gives the code's.
grpo:
  samplers: [multi_temperature]
  estimator: dual_anchor
  kl: kl_by_sign
actor_rollout_ref:
  rollout:
    n: 4
