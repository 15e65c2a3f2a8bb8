"""The built-in advantage estimators."""

from collections.abc import Callable

from grpo_plugins import hookimpl
from grpo_plugins.estimators.decoupled import decoupled
from grpo_plugins.estimators.dr_grpo import dr_grpo
from grpo_plugins.estimators.dual_anchor import dual_anchor
from grpo_plugins.estimators.gigpo import gigpo
from grpo_plugins.estimators.leave_one_out import leave_one_out
from grpo_plugins.estimators.maxrl import maxrl
from grpo_plugins.estimators.pass_at_k import pass_at_k
from grpo_plugins.estimators.turn_return import turn_return
from grpo_plugins.estimators.zscore import zscore


@hookimpl
def grpo_estimators() -> list[Callable]:
    return [decoupled, dr_grpo, dual_anchor, gigpo, leave_one_out, maxrl, pass_at_k, turn_return, zscore]
