"""verl's training worker, taught to follow the driver's plan. A batch with no plan runs as in stock verl."""

import gc
import math
import os
from collections import deque
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from verl.experimental.separation.engine_workers import DetachActorWorker
from verl.utils import tensordict_utils as tu
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.verl.learner import megatron
from grpo_plugins.hosts.verl.learner.layout import restore_position_layout
from grpo_plugins.hosts.verl.learner.lean.engine import register_lean_engine
from grpo_plugins.hosts.verl.learner.teacher_worker import HoldsTeacher
from grpo_plugins.hosts.verl.settings import FSDP


@dataclass(frozen=True)
class Update:
    """One optimiser step."""

    start: int
    stop: int
    """The slice of each rank's rows."""
    tokens: int
    size: int
    """The whole mini-batch's trained tokens and scored rows, for verl's own losses."""
    step: int
    old_pass_ran: bool
    """Whether the pass for the old log-probs ran. If it did not, the update logs what that pass would have."""


class PlannedWorker(TrainingWorker):
    _updates: deque[Update] | None = None

    def __init__(self, config: Any) -> None:
        # verl looks an engine up by vendor first. Only this worker's process sees the variable.
        if config.engine_config.strategy in (*FSDP, "megatron"):
            os.environ["VERL_ENGINE_VENDOR"] = register_lean_engine(config.engine_config.strategy)
        if config.engine_config.strategy == "megatron":
            megatron.run_without_apex(config.engine_config)
        super().__init__(config)

    def reset(self) -> None:
        super().reset()
        # The libraries' and the model's objects live for good. Scanning them stalls the GPU in mid-pass.
        gc.collect()
        gc.freeze()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Load a checkpoint, and keep the run's optimiser settings, which the checkpoint's would silently replace."""
        if self.engine_config.strategy == "megatron":
            megatron.resume_the_schedule(self.engine)
        if self.engine_config.strategy not in FSDP:  # there a change is refused
            super().load_checkpoint(*args, **kwargs)
            return
        optimizer, scheduler = self.engine.optimizer, self.engine.lr_scheduler
        configured = [{key: group[key] for key in group.keys() - {"params"}} for group in optimizer.param_groups]
        base_rates = list(scheduler.base_lrs)
        super().load_checkpoint(*args, **kwargs)
        scheduler.base_lrs = base_rates
        for group, settings, schedule in zip(optimizer.param_groups, configured, scheduler.lr_lambdas, strict=True):
            group.update(settings, lr=settings["initial_lr"] * schedule(scheduler.last_epoch))

    def infer_batch(self, data: TensorDict) -> TensorDict:
        restore_position_layout(data)
        return super().infer_batch(_with_row_temperatures(data))

    def train_mini_batch(self, data: TensorDict) -> TensorDict:
        restore_position_layout(data)
        updates = tu.pop(data, "grpo_updates")
        self._updates = None if updates is None else deque(updates)
        if updates is not None:
            # verl cuts mini-batches of one size. A batch sampler lets them differ, and needs a batch size of 1.
            sampler = [list(range(update.start, update.stop)) for update in updates]
            tu.assign_non_tensor(data, num_mini_batch=len(data), epochs=1, dataloader_kwargs={"batch_sampler": sampler})
        output = super().train_mini_batch(_with_row_temperatures(data))
        # Here, after the last collective, no other rank is left waiting.
        on_megatron = updates is not None and output is not None and self.engine_config.strategy == "megatron"
        if on_megatron and not all(map(math.isfinite, tu.get(output, "metrics")["grad_norm"])):
            raise GrpoError(
                "The gradient was not finite, and Megatron does not skip such a step, so the weights are spoiled. "
                "Resume from the last checkpoint."
            )
        return output

    def train_batch(self, data: TensorDict) -> TensorDict:
        if self._updates is not None:
            update = self._updates.popleft()
            # As in verl, the scheduler steps once per rollout; verl's own count assumes equal mini-batches.
            tu.assign_non_tensor(data, grpo_update=update, update_lr_scheduler=not self._updates)
        return super().train_batch(data)


class PlannedActorWorker(HoldsTeacher, ActorRolloutRefWorker):
    actor_worker_cls = ref_worker_cls = PlannedWorker


class PlannedDetachedWorker(HoldsTeacher, DetachActorWorker):
    """The worker of `separate_async`, which keeps a copy of the old policy's weights through a step's updates."""

    actor_worker_cls = ref_worker_cls = PlannedWorker


def _with_row_temperatures(data: TensorDict) -> TensorDict:
    # A column named `temperature` would be overwritten on its way here by the batch's one value.
    if tu.get(data, "grpo_own_temperature"):
        data.pop("temperature")
        data["temperature"] = data["grpo_temperature"].float()
    return data
