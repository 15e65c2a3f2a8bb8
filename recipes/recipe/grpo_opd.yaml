# @package _global_
# GRPO with a teacher: the group's advantage plus beta (log pi_teacher - log pi_old) for each token.
defaults: [_base, _self_]
# Differs: verl's own mix clips the two terms apart, and adds the losses.
grpo:
  loss: distill
