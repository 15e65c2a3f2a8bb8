# @package _global_
# RLSD (arXiv 2604.03128): the model itself, shown the answer, decides how much of the advantage each token gets.
defaults: [_base, _self_]
# The share, its bound and the clip are those of the authors' rlsd_config.yaml.
# Differs: their launch script also lets the share decay (decay_steps: 60), and teaches with a copy of the model that it
# renews every 20 steps. Here the teacher has the current weights. The hint's words are our own.
grpo:
  shapers: [show_solution]
  loss: teacher_weight
  options:
    ppo: {clip_high: 0.28}
