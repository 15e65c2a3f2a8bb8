"""The driver's side of sampling: it starts an allocator's rounds, and judges the workers' reports."""

import threading
from collections import Counter
from typing import Any

import ray
import torch
from tensordict import TensorDict
from verl.trainer.ppo.v1 import AgentLoopManagerTQ

from grpo_plugins.core.method import Method
from grpo_plugins.errors import ConfigError
from grpo_plugins.hosts.common.metrics import mean_reports
from grpo_plugins.hosts.common.outcomes import UNSCORED, stop_if_most_failed
from grpo_plugins.hosts.common.prompt_history import PromptHistory
from grpo_plugins.hosts.common.selection import PromptChooser
from grpo_plugins.hosts.common.source_metrics import source_metrics
from grpo_plugins.hosts.verl.rollout.allocation import allocate
from grpo_plugins.hosts.verl.rollout.report import FailedSamples, RolloutReport
from grpo_plugins.hosts.verl.rollout.worker import SamplingWorker


class SamplingManager(AgentLoopManagerTQ):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.agent_loop_workers_class = ray.remote(SamplingWorker)
        self._validation_rows = 0
        self._reports: list[RolloutReport] = []
        self._allocations: list[dict[str, float]] = []
        self._allocation_error: Exception | None = None

    def attach(self, method: Method, history: PromptHistory | None, chooser: PromptChooser | None) -> None:
        """Take what the manager shares with the trainer, since verl builds it from the config alone."""
        self._method, self._history, self._chooser = method, history, chooser

    def generate_sequences(self, prompts: TensorDict) -> None:
        validating = "validate" in prompts
        if validating:  # numbered for their seeds, since rows may repeat a prompt
            prompts["grpo_position"] = self._validation_rows + torch.arange(len(prompts))
            self._validation_rows += len(prompts)
        super().generate_sequences(prompts)
        if self._method.allocator and not validating:
            # In a thread, so that an asynchronous trainer goes on training meanwhile.
            threading.Thread(target=self._allocate, args=(prompts,), daemon=True).start()

    def _allocate(self, prompts: TensorDict) -> None:
        try:
            size = self.rollout_config.n
            self._allocations.append(allocate(self._method, prompts, size, self.agent_loop_workers, self._history))
        except Exception as error:
            self._allocation_error = error
        finally:
            ray.get([worker.close_groups.remote(list(prompts["uid"])) for worker in self.agent_loop_workers])

    def check_training(self, least_draws: int = 0) -> None:
        """Raises, with the cause, if the step cannot go on. Fewer than `least_draws` are too few to judge by."""
        if self._allocation_error:
            raise self._allocation_error
        self._reports += self._collect(validating=False)
        self._judge(self._reports, least_draws)

    def check_validation(self) -> dict[str, float]:
        """Raise, with the cause, if most of a validation's samples failed.

        Otherwise return their count, as a metric.
        """
        self._validation_rows = 0
        reports = self._collect(validating=True)
        self._judge(reports, 0)
        return {"grpo/val/failed_rows": _failures(reports).total()}

    def take_failed(self) -> list[FailedSamples]:
        """The failed samples that `check_training` has learned of since the last call."""
        failed = [group for report in self._reports for group in report.failed]
        for report in self._reports:
            report.failed = []
        return failed

    def finish_step(self) -> dict[str, float]:
        """The metrics of everything that was sampled since the last step."""
        reports, allocations, self._reports, self._allocations = self._reports, self._allocations, [], []
        metrics = mean_reports([*allocations, *(each for report in reports for each in report.samplers)])
        if self._chooser:
            for key, accuracies in (pair for report in reports for pair in report.accuracies):
                self._chooser.record(key, accuracies)
            metrics |= self._chooser.take_metrics()
        if self.reward_loop_worker_handles is not None:  # otherwise a reward model has yet to score the samples
            metrics |= source_metrics(group for report in reports for group in report.groups)
        failures = _failures(reports)
        return metrics | {
            "grpo/rollouts": sum(report.draws for report in reports),
            "grpo/unscored_rows": failures[UNSCORED],
            "grpo/failed_rows": failures.total() - failures[UNSCORED],
        }

    def _collect(self, validating: bool) -> list[RolloutReport]:
        return ray.get([worker.take_report.remote(validating) for worker in self.agent_loop_workers])

    def _judge(self, reports: list[RolloutReport], least_draws: int) -> None:
        for report in reports:
            if report.fatal:
                raise report.fatal
        if (draws := sum(report.draws for report in reports)) < least_draws:
            return
        stop_if_most_failed(_failures(reports), draws)
        if 0 < sum(report.rewordings for report in reports) == sum(report.ignored_rewordings for report in reports):
            loop = self.rollout_config.agent.default_agent_loop
            raise ConfigError(f"The agent loop {loop} ignores `raw_prompt`, so its prompts cannot be reworded.")


def _failures(reports: list[RolloutReport]) -> Counter[str]:
    return sum((report.failures for report in reports), Counter[str]())
