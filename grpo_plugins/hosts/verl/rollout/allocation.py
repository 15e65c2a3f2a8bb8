"""Groups whose sizes an allocator decides. The driver runs its rounds, and the workers hold the groups meanwhile."""

import asyncio
from typing import Any

import ray
import torch
from tensordict import TensorDict

from grpo_plugins.api.pool import Pool
from grpo_plugins.core.method import Method
from grpo_plugins.hosts.common.prompt_history import PromptHistory
from grpo_plugins.hosts.verl.rollout.group import Group
from grpo_plugins.hosts.verl.rollout.prompts import prompt_keys


def allocate(
    method: Method, prompts: TensorDict, group_size: int, workers: list[Any], history: PromptHistory | None
) -> dict[str, float]:
    """The driver's side: samples prompts that the workers already hold, round by round. Returns the metrics."""
    uids, keys = list(prompts["uid"]), prompt_keys(prompts)
    sizes = prompts["__rollout_n__"] if "__rollout_n__" in prompts else [group_size] * len(uids)
    pool = Pool(sum(map(int, sizes)), history.read(keys) if history else torch.zeros(len(uids), 0), prompts)
    rewards: dict[str, list[float]] = {uid: [] for uid in uids}
    while any(counts := method.allocate(pool, int(prompts["global_steps"]))):
        for found in ray.get([worker.draw.remote(dict(zip(uids, counts, strict=True))) for worker in workers]):
            rewards |= found
        pool.rewards = list(rewards.values())
    if history:
        history.write(keys, pool.history)
    return {"group_size_min": int(pool.drawn.min()), "group_size_max": int(pool.drawn.max())} | pool.reports


class HeldGroups:
    """A worker's side: its groups that are open to further draws, by uid."""

    def __init__(self) -> None:
        self._groups: dict[str, asyncio.Future[Group]] = {}
        self._closed: dict[str, asyncio.Event] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._closed

    def expect(self, uids: list[str]) -> None:
        """Prepare to hold these prompts, since the driver's first round may arrive before verl has started them."""
        self._groups |= {uid: asyncio.Future() for uid in uids}
        self._closed |= {uid: asyncio.Event() for uid in uids}

    async def hold(self, uid: str, group: Group) -> None:
        """Hold a group open to further draws, until the driver closes it."""
        self._groups[uid].set_result(group)
        await self._closed[uid].wait()

    def forget(self, uid: str) -> None:
        """Forget a prompt that verl is done with.

        If it failed before its group was held, the driver's round fails too.
        """
        if self._closed.pop(uid, None) and not self._groups[uid].done():
            self._groups[uid].set_exception(RuntimeError("A prompt failed before its first draw."))
        else:
            self._groups.pop(uid, None)

    async def draw(self, counts: dict[str, int]) -> dict[str, list[Any]]:
        async def rewards(uid: str) -> list[Any]:
            group = await self._groups[uid]
            await group.draw(counts[uid])
            return [sample.reward for sample in group.scored]

        here = [uid for uid in self._groups if counts.get(uid)]
        return dict(zip(here, await asyncio.gather(*map(rewards, here)), strict=True))

    def close(self, uids: list[str]) -> None:
        for uid in self._closed.keys() & uids:
            self._closed[uid].set()
