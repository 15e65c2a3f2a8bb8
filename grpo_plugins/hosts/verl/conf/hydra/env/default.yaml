# @package _global_
# Stands in for Hydra's empty default, so that drop-in names are checked too: they come with no recipe.
# The callback does nothing in a run that selects none of this package's names.
hydra:
  callbacks:
    grpo_plugins:
      _target_: grpo_plugins.hosts.verl.before_ray.BeforeRay
