"""Hands runs to Slurm or to Ray. Their jobs outlive the command, which finds them again by their ids."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from typing import Protocol

from omegaconf import DictConfig

from grpo_plugins.core.gpu_pools import gpu_pools
from grpo_plugins.core.recipe_files import ROOT
from grpo_plugins.errors import GrpoError
from grpo_plugins.sweep.runs import Run


class Queue(Protocol):
    def submit(self, runs: Sequence[Run], configs: dict[str, DictConfig], busy: bool) -> list[Run]:
        """Start those of the runs that the queue can take now, and return them. `configs` has each arm's."""

    def active_jobs(self) -> set[str]:
        """The jobs that wait or run."""

    def save_output(self, run: Run) -> None:
        """Leave the output of the run's job, which has ended, in the run's `job.log`."""


class SlurmQueue:
    """One job array for each arm, since arms may differ in size. The index is the seed."""

    def __init__(self, options: str) -> None:
        try:
            self._options = shlex.split(options)
        except ValueError as error:
            raise GrpoError(f"Cannot read --sbatch {options}: {error}.") from None

    def submit(self, runs: Sequence[Run], configs: dict[str, DictConfig], busy: bool) -> list[Run]:
        for arm in dict.fromkeys(run.arm for run in runs):
            seeds = [run for run in runs if run.arm == arm]
            for run in seeds:
                run.note_start()
                (run.folder / "job.log").unlink(missing_ok=True)  # its last error would pass for this job's
            folder, pools = seeds[0].folder.parent, gpu_pools(configs[arm.name])
            # Where pools share the allocation, each keeps the size that was checked.
            sizes = [f"{pool.section}.n_gpus_per_node={pool.gpus_per_node}" for pool in pools if len(pools) > 1]
            sizes += [f"{pool.section}.nnodes={pool.nodes}" for pool in pools if len(pools) > 1]
            answer = _slurm(
                "sbatch",
                "--parsable",
                f"--job-name={arm.name}",
                f"--array={','.join(str(run.seed) for run in seeds)}",
                f"--nodes={sum(pool.nodes for pool in pools)}",
                f"--gpus-per-node={max(pool.gpus_per_node for pool in pools)}",
                f"--output={str(folder).replace('%', '%%')}/seed-%a/job.log",
                *self._options,
                *(str(ROOT / "slurm.sh"), arm.recipe, "--seed", "%a", "--out", f"{folder}/seed-%a", *arm.overrides),
                *sizes,
            )
            array = answer.strip().partition(";")[0]  # the rest names the cluster
            for run in seeds:
                run.note_job(f"{array}_{run.seed}")
        return list(runs)

    def active_jobs(self) -> set[str]:
        return set(_slurm("squeue", "--me", "--all", "--array", "--noheader", "--format=%i").split())

    def save_output(self, run: Run) -> None:
        """Do nothing, since Slurm has written the output there."""


def _slurm(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise GrpoError(f"There is no {command[0]} here. Run the sweep on a login node of the cluster.") from None
    except subprocess.CalledProcessError as error:
        raise GrpoError(f"{command[0]} failed: {error.stderr.strip()}") from None


class RayQueue:
    """One job at a time. verl does not wait for GPUs, and two of its jobs would share one TransferQueue."""

    def __init__(self, address: str) -> None:
        from ray.job_submission import JobSubmissionClient

        if not address.startswith(("http://", "https://")):
            raise GrpoError(f"--ray takes the address of Ray's dashboard, such as http://HEAD:8265, not {address}.")
        self._address = os.environ["RAY_API_SERVER_ADDRESS"] = address  # the client prefers this to its argument
        with self._errors():
            self._client = JobSubmissionClient(address)

    def submit(self, runs: Sequence[Run], configs: dict[str, DictConfig], busy: bool) -> list[Run]:
        if busy:
            return []
        run = runs[0]
        train = ["grpo-plugins", "train", run.arm.recipe, "--seed", str(run.seed), "--out", str(run.folder)]
        # So that a relative path means on the cluster what it meant when it was checked.
        entrypoint = f"cd {shlex.quote(os.getcwd())} && {shlex.join([*train, *run.arm.overrides])}"
        run.note_start()
        with self._errors():
            run.note_job(self._client.submit_job(entrypoint=entrypoint, metadata={"name": run.name}))
        return [run]

    def active_jobs(self) -> set[str]:
        with self._errors():
            return {job.submission_id for job in self._client.list_jobs() if not job.status.is_terminal()}

    def save_output(self, run: Run) -> None:
        with self._errors():
            (run.folder / "job.log").write_text(self._client.get_job_logs(run.record()["job"]), encoding="utf-8")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise GrpoError(f"Ray's dashboard at {self._address} did not take the request: {error}") from None
