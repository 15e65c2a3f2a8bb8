"""Names a run for verl's loggers, and has them write inside the run's folder."""

import os
from pathlib import Path

from omegaconf import DictConfig

VERLS_PROJECT, VERLS_EXPERIMENT = "verl_examples", "gsm8k"
PROJECT = "grpo-plugins"


def place_dashboards(config: DictConfig) -> None:
    """Name the run, and set its loggers' folders.

    Call this in the process that builds verl's loggers, which read their folders from its environment.
    """
    if not config.run_dir:
        return
    folder, trainer = Path(config.run_dir).expanduser().resolve(), config.trainer
    trainer.default_local_dir = trainer.default_local_dir  # verl's default follows the names, and must not move
    in_sweep = folder.name == f"seed-{config.seed}"
    arm = folder.parent.name if in_sweep else folder.name
    name = arm if config.seed is None else f"{arm}/seed-{config.seed}"
    if trainer.experiment_name == VERLS_EXPERIMENT:
        trainer.experiment_name = name
        if "VERL_FILE_LOGGER_ROOT" not in os.environ:
            os.environ.setdefault("VERL_FILE_LOGGER_PATH", str(folder / "metrics.jsonl"))
    elif in_sweep:  # every run of the sweep was given this name
        trainer.experiment_name = f"{trainer.experiment_name}-{arm}-seed-{config.seed}"
    if trainer.project_name == VERLS_PROJECT:
        trainer.project_name = PROJECT
    if in_sweep:
        os.environ.setdefault("WANDB_RUN_GROUP", f"{folder.parents[1].name}/{arm}")
        if shared := os.getenv("TENSORBOARD_DIR"):
            os.environ["TENSORBOARD_DIR"] = str(Path(shared, name))
    os.environ.setdefault("TENSORBOARD_DIR", str(folder / "tensorboard"))
    os.environ.setdefault("WANDB_DIR", str(folder))
    os.environ.setdefault("SWANLAB_LOG_DIR", str(folder / "swanlog"))
