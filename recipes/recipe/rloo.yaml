# @package _global_
# RLOO (arXiv 2402.14740): REINFORCE on whole responses, with the group's other rewards as the baseline.
defaults: [_base, _self_]
# The advantage follows verl's rloo. The paper has groups of 2 and 4. With one update per rollout the clip never acts.
# Left out: the paper's KL penalty in the reward. grpo.kl=k3 puts one in the loss.
grpo:
  estimator: leave_one_out
  aggregation: seq-mean-token-sum
actor_rollout_ref:
  rollout:
    n: 4
