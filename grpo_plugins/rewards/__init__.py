"""The built-in rewards: as plugins, and as plain functions."""

from grpo_plugins.api.hooks import Function, hookimpl
from grpo_plugins.rewards import verified
from grpo_plugins.rewards.constraints import constraint_reward, validate_constraints
from grpo_plugins.rewards.fusion import sandbox_fusion
from grpo_plugins.rewards.math_answer import math_reward
from grpo_plugins.rewards.programs import code, code_reward
from grpo_plugins.rewards.rubric import judge

__all__ = ["code_reward", "constraint_reward", "math_reward", "validate_constraints"]


@hookimpl
def grpo_rewards() -> list[Function]:
    return [verified.math, verified.constraints, code, sandbox_fusion, judge]
