"""Lets a response to a reworded prompt be trained on the original prompt."""

import asyncio
from typing import Any

from grpo_plugins.errors import ConfigError
from grpo_plugins.hosts.verl.rollout.report import RolloutReport


class Anchor:
    """One group's original prompt, in the tokens that the agent loop built for a sibling that was not reworded."""

    def __init__(self, anchored: bool, loop_name: str, report: RolloutReport) -> None:
        self._anchored, self._loop_name, self._report = anchored, loop_name, report
        self._original: asyncio.Future[list[int] | None] = asyncio.Future()

    async def apply(self, wording: int, outputs: list[Any]) -> None:
        """Counts a rewording and, if the method is anchored, swaps in the original prompt's tokens."""
        if self._anchored and len(outputs) > 1:
            raise ConfigError(f"The agent loop {self._loop_name} returns several outputs, which cannot be anchored.")
        if self._anchored and outputs[0].multi_modal_data:
            raise ConfigError("Multimodal prompts cannot be anchored.")
        if not wording:
            self.settle(outputs[0].prompt_ids)
            return
        original = await self._original
        if original is None and self._anchored:
            raise RuntimeError("No response to the original wording succeeded, so there is nothing to anchor to.")
        self._report.rewordings += 1
        self._report.ignored_rewordings += outputs[0].prompt_ids == original
        if self._anchored:
            outputs[0].prompt_ids = list(original or ())

    def settle(self, original: list[int] | None) -> None:
        """Record the original prompt's tokens, or None if every draw of that wording has failed.

        Only the first call counts.
        """
        if not self._original.done():
            self._original.set_result(original)
