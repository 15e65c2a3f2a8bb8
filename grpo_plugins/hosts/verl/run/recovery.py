"""The part of our trainers that saves, resumes, and keeps the finished steps when a run stops early."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import PPOTrainer

from grpo_plugins.hosts.verl.run.checkpoints import Checkpoints
from grpo_plugins.hosts.verl.run.stopping import StopGuard


class RecoveringTrainer(PPOTrainer):
    global_steps: int

    def __init__(self, config: DictConfig, checkpoints: Checkpoints) -> None:
        self._checkpoints, self.state, self._guard = checkpoints, checkpoints.state, StopGuard(config)
        super().__init__(config)

    def stop_if_asked(self) -> None:
        self._guard.stop_if_asked()

    def fit(self, agent_loop_manager: Any) -> None:
        try:
            super().fit(agent_loop_manager)
        except Exception:
            try:
                self._save_finished_steps()
            except Exception:  # the first error is the one to show
                logging.getLogger(__name__).exception("The finished steps could not be saved")
            raise

    def step(self, metrics: dict, timing_raw: dict) -> KVBatchMeta:
        self.stop_if_asked()
        if self.trainer_mode == "sync" and self._guard.finished_step:  # otherwise verl saves the prompts in flight
            self._guard.place_in_data = self.train_dataloader.state_dict()
        return super().step(metrics, timing_raw)

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        """An error in here leaves weights that must not be saved."""
        self._guard.finished_step = None
        yield

    def finish_step(self, batch: KVBatchMeta, metrics: dict) -> None:
        self._guard.finished_step, self._guard.place_in_data = self.global_steps, None
        self.state.metrics, self._finished_batch = metrics, batch

    def _load_checkpoint(self) -> None:
        self._checkpoints.load(super()._load_checkpoint, self.train_dataloader)

    def _save_checkpoint(self) -> None:
        # verl adds its own metrics only after saving, and the checkpoint keeps them in case the log never gets them.
        self.state.metrics = {name: value for name, value in self.state.metrics.items() if not isinstance(value, dict)}
        timings = self.timing_raw | {"step": sum(self.timing_raw.values())}
        epoch = (self.global_steps - 1) // self.steps_per_epoch
        self._compute_metrics(self._finished_batch, self.state.metrics, timings, self.global_steps, epoch)
        self._guard.finished_step = None  # if this save fails, another would too
        self._checkpoints.save(self.global_steps, super()._save_checkpoint)
        self._guard.finished_step = self.global_steps

    def _save_finished_steps(self) -> None:
        step = self._guard.finished_step
        if not step or step == self._checkpoints.saved_step or self.config.trainer.save_freq <= 0:
            return
        # Saving needs the GPUs' memory. The rollout may be asleep already, or be the cause of the stop.
        with contextlib.suppress(Exception):
            self.checkpoint_manager.abort_replicas()
            self.checkpoint_manager.sleep_replicas()
        if place := self._guard.place_in_data:  # a resumed run then draws the unfinished step's prompts again
            self.train_dataloader.load_state_dict(place)
        self.global_steps = step
        self._checkpoints.save(step, super()._save_checkpoint)
        print(f"grpo-plugins: saved step {step} before stopping")
