"""The built-in policy and KL losses."""

from collections.abc import Callable

from grpo_plugins import hookimpl
from grpo_plugins.losses.abc import abc
from grpo_plugins.losses.clipped_weight import clipped_weight
from grpo_plugins.losses.distill import distill
from grpo_plugins.losses.divergence_mask import divergence_mask
from grpo_plugins.losses.entropy_on_ties import entropy_on_ties
from grpo_plugins.losses.high_entropy import high_entropy
from grpo_plugins.losses.k3 import k3
from grpo_plugins.losses.kl_by_sign import kl_by_sign
from grpo_plugins.losses.ppo import ppo
from grpo_plugins.losses.sequence_clip import sequence_clip
from grpo_plugins.losses.soft_gate import soft_gate
from grpo_plugins.losses.teacher_weight import teacher_weight
from grpo_plugins.losses.weighted_k3 import weighted_k3


@hookimpl
def grpo_losses() -> list[Callable]:
    return [
        abc,
        clipped_weight,
        distill,
        divergence_mask,
        entropy_on_ties,
        high_entropy,
        k3,
        kl_by_sign,
        ppo,
        sequence_clip,
        soft_gate,
        teacher_weight,
        weighted_k3,
    ]
