"""verl's checkpoints, with our state in them, and safe against a kill or a full disk at any point of a save."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from grpo_plugins.core.method import Method
from grpo_plugins.errors import GrpoError
from grpo_plugins.files import written_whole
from grpo_plugins.hosts.verl.run.resuming import changes, data_starts_again, description
from grpo_plugins.hosts.verl.run.state import STATE_FILE, TRACKER, RunState, resumed_checkpoint, step_of, tracked_step

NEARLY_FULL_BYTES = 16 << 20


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
        self._previous_actor: Path | None = None
        self.saved_step = step_of(self._resumed) if self._resumed else 0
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

    def save(self, step: int, save_verls_files: Callable[[], None]) -> None:
        root = Path(self._config.trainer.default_local_dir)
        folder = root / f"global_step_{step}"
        try:
            # First, so that a checkpoint which verl marks as whole always has it.
            self.state.save(folder, self._description)
            self._save_and_prune(folder, save_verls_files)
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

    def _save_and_prune(self, folder: Path, save_verls_files: Callable[[], None]) -> None:
        trainer = self._config.trainer
        if trainer.max_actor_ckpt_to_keep != 1 and not trainer.get("remove_previous_ckpt_in_save"):
            save_verls_files()
            return
        # verl would delete the previous weights while its tracker still names them. Told to keep two, it deletes
        # only older ones.
        asked = {key: trainer.get(key) for key in ("max_actor_ckpt_to_keep", "remove_previous_ckpt_in_save")}
        with open_dict(trainer):
            trainer.update(max_actor_ckpt_to_keep=2, remove_previous_ckpt_in_save=False)
            save_verls_files()
            trainer.update(asked)
        if self._previous_actor:
            shutil.rmtree(self._previous_actor, ignore_errors=True)
        self._previous_actor = folder / "actor"
