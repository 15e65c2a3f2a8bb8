"""Asks verl's own teacher servers, of `distillation.*`, to score a sample's outputs."""

import asyncio
from typing import Any

from torch import Tensor

from grpo_plugins.errors import DataError

NO_TEACHER = "routing key"
"""What verl's errors for a row that names no teacher, or an unknown one, have in common."""


async def served_log_probs(worker: Any, outputs: list[Any], row: dict[str, Any]) -> list[Tensor]:
    """Return the teacher's log-probs of each output's response. verl itself scores only an episode's last output."""
    return await asyncio.gather(*(_score(worker, output, row) for output in outputs))


async def _score(worker: Any, output: Any, row: dict[str, Any]) -> Tensor:
    try:
        await worker._compute_teacher_logprobs(output, output.prompt_ids, output.response_ids, False, row)
    except ValueError as error:
        if NO_TEACHER not in str(error).lower():
            raise
        # Were this only a failed sample, the run would leave out a whole data source and go on.
        raise DataError(f"The prompt with index {row.get('index')} has no teacher. verl says: {error}") from error
    del output.extra_fields["teacher_ids"]
    # Position i scores token i + 1.
    log_probs = output.extra_fields.pop("teacher_logprobs")[len(output.prompt_ids) - 1 : -1, 0].float()
    if not log_probs.isfinite().all():
        raise RuntimeError("The teacher's server gave a log-prob that is not finite.")
    return log_probs
