# @package _global_
# MDP-GRPO (arXiv 2606.06058): several temperatures, a goal anchor, prospect shaping and a KL by the advantage's sign.
defaults: [_base, _self_]
grpo:
  samplers: [multi_temperature]
  estimator: dual_anchor
  kl: kl_by_sign
actor_rollout_ref:
  rollout:
    n: 4
