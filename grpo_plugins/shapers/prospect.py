import torch
from torch import Tensor

from grpo_plugins import Groups, Positive, declare


def prospect_value(value: Tensor, beta: float, lambda_pos: float, lambda_neg: float) -> Tensor:
    bounded = torch.tanh(beta * value)
    return torch.where(value >= 0, lambda_pos * bounded, lambda_neg * bounded)


@declare()
def prospect(
    groups: Groups, *, beta: Positive = 0.8, lambda_pos: Positive = 1.25, lambda_neg: Positive = 2.0
) -> Tensor:
    """PT(v) = lambda tanh(beta v), with lambda_pos for v >= 0 and lambda_neg below.

    Bounds the value and weighs losses above gains. It is meant for `advantage_shapers`, where v is the advantage.
    MDP-GRPO: Salmani-Zarchi et al., arXiv 2606.06058.
    """
    return prospect_value(groups.rewards, beta, lambda_pos, lambda_neg)
