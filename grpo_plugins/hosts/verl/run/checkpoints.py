"""verl's checkpoints, with our state in them, and safe against a kill or a full disk at any point of a save."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from grpo_plugins.core.method import Method
from grpo_plugins.errors import GrpoError
from grpo_plugins.files import written_whole
from grpo_plugins.hosts.verl.run.best import Best, read_best, write_best
from grpo_plugins.hosts.verl.run.resuming import changes, data_starts_again, description
from grpo_plugins.hosts.verl.run.state import STATE_FILE, TRACKER, RunState, resumed_checkpoint, step_of, tracked_step
from grpo_plugins.hosts.verl.settings import ROLLOUT
from grpo_plugins.provenance import REWARD, VALIDATION_DATA, differing, made_from

NEARLY_FULL_BYTES = 16 << 20
VALIDATION = (VALIDATION_DATA, *REWARD, "data.val_max_samples", f"{ROLLOUT}.response_length", f"{ROLLOUT}.val_kwargs")
"""The keys that decide what a validation score means."""


class Checkpoints:
    def __init__(self, config: DictConfig, method: Method) -> None:
        """Find the checkpoint to resume from.

        Do this before the run folder's files are rewritten, and before verl edits the config.
        """
        self._config, self._resumed = config, resumed_checkpoint(config)
        self._description = description(config, method)
        self.changed = changes(config, method, self._resumed) if self._resumed else {}
        self.data_changed = data_starts_again(self.changed)
        self.failed = False
        """Whether a save has failed."""
        trainer = config.trainer
        self._root = Path(trainer.default_local_dir)
        self._most_kept = (
            1 if trainer.get("remove_previous_ckpt_in_save") else max(trainer.max_actor_ckpt_to_keep or 0, 0)
        )
        self._prunable: list[int] = []
        """The steps whose weights count towards that limit. As in verl, those saved before a resume do not."""
        self._measured_by = made_from(config, VALIDATION)
        self.saved_step = step_of(self._resumed) if self._resumed else 0
        best = read_best(self._root) if self._resumed else None
        self.best = best if best and best.step <= self.saved_step else None  # a later step will be overwritten
        self.state = RunState(method, self._resumed)
        if self.changed:  # the batches may have another size now
            self.state.batches = 0
        if self._resumed and self._resumed.resolve().parent != Path(config.trainer.default_local_dir).resolve():
            self.state.metrics = {}  # that step belongs in the other run's log
        if self._resumed and not (self._resumed / STATE_FILE).exists():  # verl alone saved it, and counted nothing
            per_step = config.data.train_batch_size * config.actor_rollout_ref.rollout.n * method.group_factor
            self.state.rollouts = self.saved_step * per_step

    def load(self, load_verls_files: Callable[[], None], loader: Any) -> None:
        trainer = self._config.trainer
        if self._resumed and trainer.resume_mode == "auto" and not tracked_step(trainer.default_local_dir):
            with written_whole(self._resumed.with_name(TRACKER)) as file:
                file.write(str(self.saved_step).encode())
        load_verls_files()
        if self.changed:
            print(f"grpo-plugins: resuming under new settings ({', '.join(self.changed.values())})")
        if self.data_changed:
            print("grpo-plugins: the saved place in the data no longer holds, so a new pass over it starts")
            loader.next_iter_state = None

    def save(self, step: int, save_verls_files: Callable[[], None], scheduled: bool = True) -> None:
        """Save a step. A checkpoint that is saved only for being the best is not `scheduled`."""
        root, folder = self._root, self.folder(step)
        try:
            # First, so that a checkpoint which verl marks as whole always has it.
            self.state.save(folder, self._description)
            self._save_and_prune(step, save_verls_files, scheduled)
        except Exception as error:
            self.failed = True
            if tracked_step(root) == str(step):  # it is whole, and a user's callback failed
                raise
            full = root.exists() and shutil.disk_usage(root).free < NEARLY_FULL_BYTES
            shutil.rmtree(folder, ignore_errors=True)  # it is of no use, and the log may need its space
            cause = "the disk is full" if full else repr(getattr(error, "cause", error))
            resume = f"The same command resumes from step {self.saved_step}." if self.saved_step else ""
            raise GrpoError(f"Cannot save {folder}: {cause}. {resume}") from error
        self.saved_step = step

    def is_best(self, score: float) -> bool:
        """Whether a score beats the best so far.

        Under another validation set, reward or sampling, the earlier best no longer counts.
        """
        return self.best is None or not self._comparable(self.best) or score > self.best.score

    def mark_best(self, step: int, score: float, unscheduled: bool) -> None:
        """Make the checkpoint of `step`, which must be whole, the best in place of the earlier one."""
        before, self.best = self.best, Best(step, score, self._measured_by, unscheduled)
        write_best(self._root, self.best)
        if before and before.step != step and self._comparable(before):
            if before.unscheduled:
                shutil.rmtree(self.folder(before.step), ignore_errors=True)
            elif before.step not in self._prunable:  # from before a resume
                self._prunable.insert(0, before.step)
        self._prune(self._most_kept)

    def folder(self, step: int) -> Path:
        return self._root / f"global_step_{step}"

    def _comparable(self, best: Best) -> bool:
        return not differing(best.measured_by, self._measured_by)

    def _save_and_prune(self, step: int, save_verls_files: Callable[[], None], scheduled: bool) -> None:
        """Save, and prune here in verl's place.

        verl would delete the best weights, and the previous ones while its tracker still names them.
        """
        trainer = self._config.trainer
        if self._most_kept > 1 and scheduled:  # as verl does, to make room
            self._prune(self._most_kept - 1)
        asked = {key: trainer.get(key) for key in ("max_actor_ckpt_to_keep", "remove_previous_ckpt_in_save")}
        with open_dict(trainer):
            trainer.update(max_actor_ckpt_to_keep=None, remove_previous_ckpt_in_save=False)
            save_verls_files()
            trainer.update(asked)
        if scheduled:
            self._prunable.append(step)
            self._prune(self._most_kept)

    def _prune(self, keep: int) -> None:
        """Deletes the weights of all but the last `keep` and the best. 0 keeps all."""
        for step in self._prunable[:-keep] if keep else ():
            if not self.best or step != self.best.step:
                shutil.rmtree(self.folder(step) / "actor", ignore_errors=True)
                self._prunable.remove(step)
