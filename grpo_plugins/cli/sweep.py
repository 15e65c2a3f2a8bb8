"""`grpo-plugins sweep`: checks every arm, trains each under each seed, and reports."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_plugins.cli.check import checked_launch
from grpo_plugins.cli.train import check_and_train
from grpo_plugins.errors import GrpoError, raise_all
from grpo_plugins.extras import require_extra

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from grpo_plugins.sweep.queues import Queue
    from grpo_plugins.sweep.runs import Run

POLL_SECONDS = 5
OUTPUT_KEYS = ("default_local_dir", "rollout_data_dir", "validation_data_dir")


def sweep(
    recipes: Annotated[str, typer.Argument(help="Recipes or YAML files, with commas between them.")],
    out: Annotated[Path, typer.Option(help="The sweep's folder; an earlier sweep's is resumed.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Hydra overrides. One with several values, key=a,b, makes arms.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Every arm trains with the seeds 1 to this.")] = 1,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs as Slurm job arrays.")] = False,
    sbatch: Annotated[str, typer.Option(help="Further options for sbatch, such as '--time=12:00:00'.")] = "",
    ray: Annotated[str | None, typer.Option(help="Submit the runs as jobs to this Ray dashboard.")] = None,
) -> None:
    """Train several arms over several seeds, and compare them."""
    require_extra("report", "jinja2", "orjson")
    from grpo_plugins.sweep.arms import plan_arms
    from grpo_plugins.sweep.runs import Run

    out, arms = out.expanduser().resolve(), plan_arms(recipes, overrides or [])
    queue = _queue(slurm, sbatch, ray)
    # Seed by seed, so that a sweep that is cut short has whole pairs.
    runs = [Run(arm, seed, out) for seed in range(1, seeds + 1) for arm in arms]
    left = [run for run in runs if not run.is_done()]
    print(f"{len(arms)} arm(s) x {seeds} seed(s): {len(left)} of {len(runs)} runs are left to train.", flush=True)
    configs = _check(left, here=queue is None)
    failures = _train_in_turn(left) if queue is None else _train_through(queue, left, configs)
    _report(runs, out, baseline=arms[0].name)
    if failures:
        typer.echo(f"{len(failures)} of {len(runs)} runs failed. The same command tries them again.", err=True)
        for run, cause in failures.items():
            typer.echo(f"- {run.name}: {cause}", err=True)
        raise typer.Exit(1)


def _queue(slurm: bool, sbatch: str, ray: str | None) -> "Queue | None":
    from grpo_plugins.sweep.queues import RayQueue, SlurmQueue

    if slurm and ray:
        raise GrpoError("Choose one of --slurm and --ray.")
    if sbatch and not slurm:
        raise GrpoError("--sbatch has no effect without --slurm.")
    if slurm:
        return SlurmQueue(sbatch)
    return RayQueue(ray) if ray else None


def _check(runs: list["Run"], here: bool) -> dict[str, "DictConfig"]:
    """Check one run of each arm and every run that has a checkpoint to resume from. Return each arm's config."""
    configs: dict[str, DictConfig] = {}
    problems: dict[str, str] = {}
    if not here:
        os.environ["RAY_ADDRESS"] = "auto"  # the jobs will have a cluster, which decides their default machine
    for run in runs:
        name = run.arm.name
        if name in problems or (name in configs and not (run.folder / "checkpoints").exists()):
            continue
        print(f"Checking {run.name}", flush=True)
        try:
            launch = checked_launch(run.arm.recipe, run.overrides, run.folder, starting=here)
            _refuse_shared_outputs(launch.config, run)
            configs[name] = launch.config
            if launch.reward_failure:
                print(f"WARNING: {launch.reward_failure}", flush=True)
        except GrpoError as error:
            problems[name] = f"{name}: {error}"
    raise_all(list(problems.values()))
    return configs


def _refuse_shared_outputs(config: "DictConfig", run: "Run") -> None:
    for key in OUTPUT_KEYS:
        if config.trainer[key] and not Path(config.trainer[key]).resolve().is_relative_to(run.folder.resolve()):
            raise GrpoError(
                f"Every run would write to trainer.{key}={config.trainer[key]}. "
                f"Keep it in the run's own folder, as in 'trainer.{key}=${{run_dir}}/NAME'."
            )


def _train_in_turn(runs: list["Run"]) -> dict["Run", str]:
    failures = {}
    for number, run in enumerate(runs, start=1):
        print(f"\n=== Run {number} of {len(runs)}: {run.name}", flush=True)
        try:
            run.note_start()
            check_and_train(run.arm.recipe, run.overrides, run.folder, "The same command resumes the sweep.")
        except (GrpoError, OSError) as error:
            failures[run] = str(error)
            print(f"{run.name} failed: {error}", flush=True)
    return failures


def _train_through(queue: "Queue", runs: list["Run"], configs: dict[str, "DictConfig"]) -> dict["Run", str]:
    jobs = queue.active_jobs()
    started = [run for run in runs if run.record().get("job") in jobs]
    waiting = [run for run in runs if run not in started]
    for run in started:
        if changed := run.changed_settings():
            job = run.record()["job"]
            raise GrpoError(f"{run.name} is in the queue with other values of {', '.join(changed)}. Cancel job {job}.")
    print("Jobs go on if you stop this command, and the same command follows them again.", flush=True)
    ended: list[Run] = []
    shown: dict[Run, str] = {}
    while started or waiting:
        if waiting:
            started += queue.submit(waiting, configs, busy=bool(started))
            waiting = [run for run in waiting if run not in started]
        time.sleep(POLL_SECONDS)
        jobs = queue.active_jobs()
        for run in list(started):
            job, state = run.record()["job"], run.progress()
            if job not in jobs:
                started.remove(run)
                ended.append(run)
                queue.save_output(run)
                state = "finished" if run.has_finished() else "failed"
            if shown.get(run) != state:
                shown[run] = state
                print(f"{run.name} (job {job}): {state}", flush=True)
    return {run: _job_failure(run) for run in ended if not run.has_finished()}


def _job_failure(run: "Run") -> str:
    from grpo_plugins.cli.process import last_error

    log = run.folder / "job.log"
    if not log.exists():
        return "Its job was ended before it began."
    cause, _ = last_error(log, 0, otherwise="Its job ended with these lines:")
    return f"{cause}\nThe job's full output: {log}"


def _report(runs: list["Run"], out: Path, baseline: str) -> None:
    from grpo_plugins.report.comparison import compare
    from grpo_plugins.report.page import write_page

    finished = [run for run in runs if run.has_finished()]
    if not finished:
        return
    comparison = compare([f"{run.arm.name}={run.folder}" for run in finished])
    # The first arm may have no finished run, or runs that are not alike and so have other labels.
    first = next((arm for arm in comparison.arms if arm.label == baseline), None)
    comparison = replace(comparison, baseline=first if len(comparison.arms) > 1 else None)
    print("\n".join(["", *comparison.describe(), write_page(comparison, out / "report.html")]))
