"""verl's agent-loop worker, made to sample each prompt as a `Group`."""

import logging
from typing import Any

from tensordict import TensorDict
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ

from grpo_plugins.hosts.verl.rollout.allocation import HeldGroups
from grpo_plugins.hosts.verl.rollout.balancer import BatchedBalancer
from grpo_plugins.hosts.verl.rollout.group import Group
from grpo_plugins.hosts.verl.rollout.loops import AgentLoops
from grpo_plugins.hosts.verl.rollout.prompts import prompt_fits
from grpo_plugins.hosts.verl.rollout.report import RolloutReport
from grpo_plugins.hosts.verl.rollout.requests import EditedRequests
from grpo_plugins.hosts.verl.rollout.scoring import Scorer
from grpo_plugins.hosts.verl.settings import method_of


class SamplingWorker(AgentLoopWorkerTQ.__ray_actor_class__):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # verl warns once per sample for any model that has no builder of its own.
        logging.getLogger("verl.utils.tokenizer.continuous_token_wiring").setLevel(logging.ERROR)
        client, rollout = self.llm_client, self.rollout_config
        if not rollout.router_config_path:  # a user's own router may be asynchronous
            client._load_balancer = BatchedBalancer(client._load_balancer)
        client.generate = EditedRequests(client.generate, self.config)

        self.method = method_of(self.config)
        self.prompt_fits = prompt_fits(self.config, self.tokenizer, self.tools)
        self.agent_loops = AgentLoops(self)
        self.scorer = Scorer(self.reward_loop_worker_handles, bool(self.method.turn_readers))
        self.reports = {False: RolloutReport(), True: RolloutReport()}
        """One report for training and, under True, one for validation, since both can run at once."""
        self._held = HeldGroups()

    # What the driver calls

    async def generate_sequences(self, batch: TensorDict) -> None:
        if self.method.allocator and "validate" not in batch:
            self._held.expect(list(batch["uid"]))
        await super().generate_sequences(batch)

    async def draw(self, counts: dict[str, int]) -> dict[str, list[float]]:
        """Samples one round of an allocator's. Returns all the rewards so far of the prompts that are here."""
        return await self._held.draw(counts)

    async def close_groups(self, uids: list[str]) -> None:
        self._held.close(uids)

    async def take_report(self, validating: bool) -> RolloutReport:
        return self.reports[validating].take()

    # What verl calls for each prompt

    async def _run_prompt(self, prompt: dict, sampling_params: dict, trajectory: dict, trace: bool = False) -> None:
        # verl is told to draw one sample, and keeps the prompt's status while that one call draws our whole group.
        rollout = self.rollout_config
        size = int(prompt.get("__rollout_n__", rollout.val_kwargs.n if trajectory["validate"] else rollout.n))
        ours = {"__rollout_n__": 1, "grpo_size": size}
        try:
            await super()._run_prompt(prompt | ours, sampling_params, trajectory, trace)
        finally:
            self._held.forget(prompt["uid"])

    async def _run_agent_loop(
        self, sampling_params: dict, trajectory: dict, *, session_id: int, trace: bool, grpo_size: int, **row: Any
    ) -> None:
        group = Group(self, row, grpo_size, sampling_params, trajectory | {"trace": trace})
        if row["uid"] in self._held:
            await self._held.hold(row["uid"], group)
        else:
            await group.draw(grpo_size)
        await group.finish()
