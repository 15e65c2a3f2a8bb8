"""The part of our trainers that saves, resumes, and keeps the finished steps when a run stops early."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils import tensordict_utils as tu

from grpo_plugins.hosts.verl.rollout.backlog import forget_restored_prompts, tidy_restored_queue
from grpo_plugins.hosts.verl.run import stopping
from grpo_plugins.hosts.verl.run.best import validation_score
from grpo_plugins.hosts.verl.run.checkpoints import Checkpoints
from grpo_plugins.hosts.verl.run.signs import NOT_SAVED, UNSAVED_STEP

log = logging.getLogger(__name__)


class RecoveringTrainer(PPOTrainer):
    """verl's trainer, with saving and resuming.

    A resumed run trains on the prompts of the step that was cut short, and has as many in flight as before.

    Under `sync` the checkpoint gets the place in the data at which that step began. An asynchronous run cannot go back
    in the data, so its checkpoint holds the prompts themselves: in verl's queue, and in our backlog.
    """

    global_steps: int

    def __init__(self, config: DictConfig, checkpoints: Checkpoints) -> None:
        self._checkpoints, self.state = checkpoints, checkpoints.state
        self._finished_step = checkpoints.saved_step
        self._finished_batch: KVBatchMeta | None = None
        self._can_save = True
        self._place_in_data: dict[str, Any] | None = None
        self._sent_early = 0
        """Prompts that are in flight already, and that the next steps would otherwise add."""
        super().__init__(config)

    def stop_if_asked(self) -> None:
        stopping.stop_if_asked(self.config)

    # Steps

    def fit(self, agent_loop_manager: Any) -> None:
        try:
            super().fit(agent_loop_manager)
        except Exception as error:
            if self._finished_step > self._checkpoints.saved_step and self.config.trainer.save_freq > 0:
                self._save_before_stopping(error)
            raise

    def step(self, metrics: dict, timing_raw: dict) -> KVBatchMeta:
        self.stop_if_asked()
        if self.trainer_mode == "sync" and self._finished_step > self._checkpoints.saved_step:
            self._place_in_data = self.train_dataloader.state_dict()
        return super().step(metrics, timing_raw)

    def _step_once(self, metrics: dict, timing_raw: dict, sample_batch_size: int) -> KVBatchMeta:
        """Train on one batch.

        `separate_async` has several to a step, and a resumed step runs only those that are left.
        """
        if self.state.batches == self.parameter_sync_step:
            return KVBatchMeta(keys=[], tags=[], partition_id="train")
        batch = super()._step_once(metrics, timing_raw, sample_batch_size)
        self.state.finish_batch()
        self.replay_buffer.finish_batch()
        return batch

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: dict) -> KVBatchMeta:
        # After a step's first batch, verl swaps the step's first weights in for this pass.
        with self.changing_weights() if self.local_trigger_step else contextlib.nullcontext():
            return super()._compute_old_log_prob(batch, metrics)

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Mark a block that changes the weights. After an error in it, they must not be saved."""
        self._can_save = False
        yield
        self._can_save = True

    def finish_step(self, batch: KVBatchMeta, metrics: dict) -> None:
        if self._finished_batch is None and self.config.trainer.save_freq > 0:
            print(UNSAVED_STEP)  # a long validation may come before the step is logged
        self._finished_step, self._place_in_data = self.global_steps, None
        self.state.metrics, self._finished_batch = metrics, batch

    # Saving

    def _save_checkpoint(self, scheduled: bool = True) -> None:
        self._complete_metrics()
        self._checkpoints.save(self.global_steps, super()._save_checkpoint, scheduled)

    def keep_if_best(self, validation: dict[str, float]) -> None:
        """Mark this step as the best if it is.

        verl saves before it validates, so a step that turns out to be the best may have no checkpoint yet.
        """
        step, checkpoints, score = self.global_steps, self._checkpoints, validation_score(validation)
        saves = self.config.trainer.save_freq > 0 and not self.config.trainer.get("val_only")
        if not saves or not step or score is None or not checkpoints.is_best(score):
            return
        if unscheduled := checkpoints.saved_step < step:
            self.state.metrics = self.state.metrics | validation
            with self.rollout_paused():
                self._save_checkpoint(scheduled=False)
        if checkpoints.folder(step).exists():  # a run may resume from another run's checkpoint
            checkpoints.mark_best(step, score, unscheduled)

    @contextlib.contextmanager
    def rollout_paused(self) -> Iterator[None]:
        """Frees the learner's GPUs between two steps, as they are when verl saves."""
        replicas, asynchronous = self.checkpoint_manager, self.trainer_mode != "sync"
        if self.trainer_mode == "separate_async":
            self.switch_to_trainer()  # as the next step would
            yield
            return
        if asynchronous:
            replicas.abort_replicas()
        replicas.sleep_replicas()
        yield
        replicas.update_weights(self.global_steps)
        if asynchronous:
            replicas.resume_generation_replicas()

    def _save_before_stopping(self, error: Exception) -> None:
        """Save the finished steps.

        The run ends with `error` whatever happens here, and if they cannot be saved, a note on it says why.
        """
        step, saved = self._finished_step, self._checkpoints.saved_step
        if self._checkpoints.failed:  # `error` says so, and another save would fail too
            return
        log.error("Saving step %d, since the run stops with: %s", step, error)
        try:
            if not self._can_save or self.state.batches == self.parameter_sync_step:
                raise RuntimeError("the run failed while its weights were changing")
            stopping.require_idle_ranks(self.actor_rollout_wg.workers)
            stopping.free_rollout_memory(self.checkpoint_manager)
            if self._place_in_data:
                self.train_dataloader.load_state_dict(self._place_in_data)
            self.global_steps = step
            self._save_checkpoint()
        except Exception as reason:
            log.exception("Saving failed")
            error.add_note(f"{NOT_SAVED} after step {saved}: {str(reason).strip()}")
        else:
            print(f"grpo-plugins: saved step {step} before stopping")

    def _complete_metrics(self) -> None:
        """Add verl's own metrics now, so that the checkpoint has them should the log not.

        verl adds them only after saving and validating.
        """
        self.state.metrics = {name: value for name, value in self.state.metrics.items() if not isinstance(value, dict)}
        if "training/global_step" not in self.state.metrics:
            timings = {"step": sum(self.timing_raw.values())} | self.timing_raw
            epoch = (self.global_steps - 1) // self.steps_per_epoch
            self._compute_metrics(self._finished_batch, self.state.metrics, timings, self.global_steps, epoch)

    # Resuming

    def _load_checkpoint(self) -> None:
        self._checkpoints.load(super()._load_checkpoint, self.train_dataloader)
        if self.trainer_mode == "sync" or not self.global_steps:
            return
        if self._checkpoints.data_changed:
            forget_restored_prompts()
        # Under new settings the stored responses may have another reward, length or number.
        in_flight = self._restored_tq_prompt_count = tidy_restored_queue(draw_all_again=bool(self._checkpoints.changed))
        self.replay_buffer.backlog.restore()
        batch_size = self.config.data.train_batch_size
        between_steps = math.floor(self.config.trainer.v1[self.trainer_mode].num_warmup_batches * batch_size)
        trained = self.state.batches * batch_size // self.parameter_sync_step
        self._sent_early = max(in_flight - between_steps, 0) + trained

    def _add_batch_to_generate(self) -> None:
        """Send a step's prompts, less those that are in flight already.

        verl would send the unfinished step's batch a second time, and every later step would be one staler.
        """
        batch_size = self.config.data.train_batch_size
        sent = min(self._sent_early, batch_size)
        self._sent_early -= sent
        self.replay_buffer.prompts += sent
        if not sent:
            super()._add_batch_to_generate()
        elif sent < batch_size:
            self._add_prompts_to_generate(batch_size - sent)

    def _add_prompts_to_generate(self, num_prompts: int) -> int:
        sent = 0
        if self.trainer_mode != "sync" and (kept := self.replay_buffer.backlog.take_restored(num_prompts)) is not None:
            tu.assign_non_tensor_data(kept, "global_steps", self.global_steps)
            sent = self._submit_batch_to_rollout(kept)
        return sent + (super()._add_prompts_to_generate(num_prompts - sent) if sent < num_prompts else 0)
