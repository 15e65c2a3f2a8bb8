"""Verifiable rewards: the answer to a math problem, and the constraints of an instruction."""

from grpo_plugins.rewards.constraints import constraint_reward, validate_constraints
from grpo_plugins.rewards.math_answer import math_reward

__all__ = ["constraint_reward", "math_reward", "validate_constraints"]
