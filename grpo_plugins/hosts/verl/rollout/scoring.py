"""Gets an episode's reward from the reward workers."""

import asyncio
import math
import random
import time
from typing import Any

import ray
from ray.util.queue import Queue

from grpo_plugins.errors import DataError
from grpo_plugins.hosts.verl.rollout.reward_request import RewardRequest
from grpo_plugins.hosts.verl.stored_turns import PREFIX, count_turns

RETRIES = 2


class Scorer:
    def __init__(self, workers: list[Any] | None, reads_turns: bool = False) -> None:
        """Score through these workers.

        There are none if a reward model shares the learner's GPUs, and scores the whole batch later.
        """
        self._workers, self._alone = workers or [], asyncio.Lock()
        self._reads_turns = reads_turns
        self._turn: Queue | None = None
        self._restart: asyncio.Future | None = None

    async def score(self, outputs: list[Any], row: dict[str, Any]) -> float | None:
        """Writes the reward into every output, and returns it. None is an episode that the reward left unscored."""
        *earlier, last = outputs
        if last.reward_score is None and not self._workers:
            if any(output.reward_score for output in earlier):
                raise DataError(
                    "A reward model on the learner's GPUs would replace the rewards of the agent loop's turns."
                )
            return 0.0
        if last.reward_score is None:  # an agent loop may score its own episode
            start = time.perf_counter()
            result = await self._call(RewardRequest.of(outputs, row))
            last.reward_score = result["reward_score"]
            last.extra_fields["reward_extra_info"] = result["reward_extra_info"]
            last.metrics.compute_score = time.perf_counter() - start
        reward = last.reward_score
        if isinstance(reward, list):
            raise DataError(
                "The reward is a list. Return {'score': its total, NAME: the list}, for a loss to read NAME."
            )
        if self._reads_turns and reward is not None and any(output.reward_score for output in earlier):
            reward = _add_up_turns(outputs)
        if reward is None or math.isnan(reward):
            return None
        if math.isinf(reward):
            raise DataError(f"The reward is {reward} for a response to the data row with index {row.get('index')}.")
        if any(output.reward_score not in (None, 0, reward) for output in earlier):
            raise DataError(
                "The agent loop gave the outputs of one episode different rewards, and this estimator sees only one. "
                "Use the recipe turn_return or gigpo, or put the total on the last output and None on the others."
            )
        reported = last.extra_fields.setdefault("reward_extra_info", {})
        for output in earlier:
            output.reward_score, output.extra_fields["reward_extra_info"] = reward, reported
        return reward

    async def _call(self, request: RewardRequest) -> dict[str, Any]:
        """Call a reward worker.

        A worker's end fails all its calls. They are tried again one at a time, so that only the cause is lost.
        """
        if result := await self._attempt(request):
            return result
        async with self._alone:
            # A queue with one place is a lock among all the agent-loop workers.
            if self._turn is None:
                self._turn = Queue(1, {"name": "grpo_reward_retries", "get_if_exists": True, "num_cpus": 0})
            await self._turn.put_async(None)
            try:
                for _ in range(RETRIES):
                    if result := await self._attempt(request):
                        return result
            finally:
                await self._turn.get_async()
        raise RuntimeError("the reward function froze or crashed its process")

    async def _attempt(self, request: RewardRequest) -> dict[str, Any] | None:
        if self._restart:
            await self._restart  # raises, with the cause, if a worker cannot start at all
        try:
            return await random.choice(self._workers).score_request.remote(request)
        except ray.exceptions.RayActorError:
            ready = [worker.__ray_ready__.options(max_task_retries=-1).remote() for worker in self._workers]
            self._restart = asyncio.gather(*ready)
            return None


def _add_up_turns(outputs: list[Any]) -> float:
    """Takes each output's reward_score for what its last turn earned, and gives every output their total."""
    key, earned = PREFIX + "reward", [output.reward_score or 0.0 for output in outputs]
    if key in outputs[-1].extra_fields.get("reward_extra_info", ()) or any(
        key in each.extra_fields for each in outputs
    ):
        raise DataError(
            f"An episode has rewards for its turns both in {key} and in its outputs' reward_score. Keep one."
        )
    for output, own in zip(outputs, earned, strict=True):
        output.extra_fields[key] = [0.0] * (count_turns(output.response_mask) - 1) + [own]
        output.reward_score = sum(earned)
    return sum(earned)
