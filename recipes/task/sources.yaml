# @package _global_
# The data and the rewards that `sources` names. `train` and `check` choose this task by themselves.
defaults: [_prepared, _self_]
