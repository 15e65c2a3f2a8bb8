# @package _global_
# MDP-GRPO (arXiv 2606.06058): several temperatures, a goal anchor, prospect shaping and a KL by the advantage's sign.
defaults: [_base, _self_]
# This follows the authors' code, at the group size for which it lists temperatures. Their README's command has 8.
# Losses weigh more than gains, as by the code's default; that command swaps the two weights.
# Differs: the goal anchor's scale is 1 / (2 sqrt(constraints)). grpo.options.dual_anchor.scale=code gives the code's.
grpo:
  samplers: [multi_temperature]
  estimator: dual_anchor
  kl: kl_by_sign
actor_rollout_ref:
  rollout:
    n: 4
