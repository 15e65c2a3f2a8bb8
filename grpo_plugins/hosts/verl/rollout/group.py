"""One prompt's group while it is sampled: the samplers' rounds of draws, and the route that each sample takes."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import transfer_queue as tq

from grpo_plugins.api.draws import Draw, Prompt, derive_seed
from grpo_plugins.api.rows import as_numbers
from grpo_plugins.errors import GrpoError, PluginError
from grpo_plugins.hosts.common.outcomes import UNSCORED, Columns, accuracy, prompt_columns, tied_at
from grpo_plugins.hosts.common.source_metrics import GroupTotals, group_totals
from grpo_plugins.hosts.verl.rollout.anchor import Anchor
from grpo_plugins.hosts.verl.rollout.buffer import TIED_AT
from grpo_plugins.hosts.verl.rollout.report import FailedSample, FailedSamples
from grpo_plugins.hosts.verl.rollout.requests import REQUESTER, Requester
from grpo_plugins.hosts.verl.rollout.storing import NewRow, new_row, store
from grpo_plugins.hosts.verl.rollout.teacher_servers import served_log_probs
from grpo_plugins.hosts.verl.sources.rewards import has_reward

if TYPE_CHECKING:
    from grpo_plugins.hosts.verl.rollout.worker import SamplingWorker

logger = logging.getLogger(__name__)


@dataclass
class Sample:
    number: int
    draw: Draw
    reward: float | None = None
    """The reward, or None until the sample has reached the end of its route."""
    reported: dict[str, Any] = field(default_factory=dict)
    """The rest of the reward function's result."""
    length: int = 0
    """The tokens that the model sampled, in all of the episode's outputs."""
    outputs: list[Any] = field(default_factory=list)
    """The episode's outputs, which are held only on the route, in case the sample fails."""


class Group:
    def __init__(self, worker: "SamplingWorker", row: dict, size: int, params: dict, trace: dict) -> None:
        """Start a group. `trace` has the step and whether this is validation, as verl tells its tracing."""
        self._worker, self._method, self._params, self._trace = worker, worker.method, params, trace
        self._step, self._validating = int(trace["step"]), bool(trace["validate"])
        self._report = worker.reports[self._validating]
        seed = derive_seed(worker.rollout_config.seed, self._step, self._validating, int(row["grpo_position"]))
        self._prompt = Prompt(list(row["raw_prompt"]), size, seed, prompt_columns(row), worker.prompt_fits)
        # verl stores a copy of the row with every response, and the prepared data's other wordings are large.
        self._row = {name: value for name, value in row.items() if name not in ("agent_name", "rephrasings")}
        self._loop_name = row["agent_name"]
        self._edited = not self._validating and bool(self._method.draw_samplers)
        self._anchored = self._edited and self._method.declares("anchored")
        self._anchor = Anchor(self._anchored, self._loop_name, self._report)
        self.scored: list[Sample] = []
        self._failed: list[FailedSample] = []

    async def draw(self, count: int) -> None:
        """Samples `count` plain draws as the samplers edit them, and then whatever more they ask for."""
        while draws := self._next_draws(count):
            samples = [Sample(number, draw) for number, draw in enumerate(draws, start=len(self._prompt.results))]
            tasks = [asyncio.create_task(self._try_route(sample)) for sample in samples]
            await asyncio.gather(*(task for task, draw in zip(tasks, draws, strict=True) if not draw.wording))
            self._anchor.settle(None)
            rows = [row for episode in await asyncio.gather(*tasks) for row in episode]
            await store(rows, "val" if self._validating else "train")
            self.scored += [sample for sample in samples if sample.reward is not None]
            self._prompt.results += [(sample.draw, sample.reward) for sample in samples]
            count = 0

    async def finish(self) -> None:
        """Reports the group. Raises if it has nothing to train on, which makes verl mark the prompt as failed."""
        self._report.samplers.append(self._prompt.reports)
        self._report.groups.append(totals := self._totals())
        if self._failed:
            self._report.failed.append(FailedSamples(self._row["uid"], totals.source, self._failed, not self.scored))
        if "grpo_key" in self._row:
            accuracies = [accuracy(sample.reported.get("acc"), sample.reward) for sample in self.scored]
            self._report.accuracies.append((int(self._row["grpo_key"], 16), accuracies))
        dynamic = None if self._validating else self._method.config.dynamic_sampling
        if (self._prompt.results or dynamic) and not self.scored:
            raise RuntimeError("No sample of this prompt succeeded.")
        if dynamic:
            await self._tag_if_tied(dynamic.metric)

    def _totals(self) -> GroupTotals:
        source, failed = str(self._row.get("data_source", "unknown")), len(self._prompt.results) - len(self.scored)
        rewards = [reward for _, reward in self._prompt.results if reward is not None]
        lengths, reported = [sample.length for sample in self.scored], [sample.reported for sample in self.scored]
        return group_totals(source, failed, rewards, lengths, reported)

    def _next_draws(self, count: int) -> list[Draw]:
        if self._validating:
            return [Draw(seed=derive_seed(self._prompt.seed, number)) for number in range(count)]
        try:
            return self._method.draws(self._prompt, count, self._step)
        except Exception as error:
            logger.exception("A sampler failed")
            self._report.fatal = error if isinstance(error, GrpoError) else PluginError(f"A sampler raised {error!r}")
            return []

    async def _try_route(self, sample: Sample) -> list[NewRow]:
        """Run a sample's route.

        A failure costs this sample only, and the driver decides from the report whether the run can go on.
        """
        try:
            return await self._route(sample)
        except Exception as error:
            self._note_failed(sample, self._report.note_error(error))
            return []
        finally:
            self._report.draws += 1
            sample.outputs = []

    def _note_failed(self, sample: Sample, why: str) -> None:
        if not self._validating:
            tokens = [(output.prompt_ids, output.response_ids, output.response_mask) for output in sample.outputs]
            reported = sample.outputs[-1].extra_fields.get("reward_extra_info") if sample.outputs else None
            messages = sample.draw.messages or self._row["raw_prompt"]
            self._failed.append(FailedSample(sample.number, why, messages, tokens, reported or {}))

    async def _route(self, sample: Sample) -> list[NewRow]:
        """Every sample's way: its agent loop, the anchor, its reward, and the rows to store."""
        worker, draw, params = self._worker, sample.draw, dict(self._params)
        row = self._row | {"session_id": sample.number}
        if draw.temperature is not None:
            params["temperature"] = draw.temperature
        if draw.messages is not None:
            row["raw_prompt"] = draw.messages
        REQUESTER.set(Requester(str(self._prompt.seed), sample.number, draw.seed if self._seeded() else None))
        outputs = sample.outputs = await worker.agent_loops.run(self._loop_name, params, row, self._trace)

        if self._edited:
            await self._anchor.apply(draw.wording, outputs)
        if self._anchored:
            row["raw_prompt"] = self._row["raw_prompt"]

        if any(part.traits.columns for part in self._method.loss_parts):
            outputs[-1].extra_fields["response_ids"] = outputs[-1].response_ids  # for the reward's extra_info
        reward = await self._reward(outputs, row)
        if reward is None:
            self._report.failures[UNSCORED] += 1
            self._note_failed(sample, UNSCORED)
            return []

        temperature = worker.rollout_config.temperature if draw.temperature is None else draw.temperature
        row["grpo_temperature"] = torch.tensor(temperature, dtype=torch.float64)
        row["grpo_wording"] = torch.tensor(draw.wording)
        sample.reported = outputs[-1].extra_fields.setdefault("reward_extra_info", {})
        rows = [new_row(worker, output, number, row) for number, output in enumerate(outputs)]
        if worker.distillation_enabled and not self._validating:
            for new, log_probs in zip(rows, await served_log_probs(worker, outputs, row), strict=True):
                new.fields["teacher_log_probs"] = log_probs
        sample.reward, sample.length = reward, sum(sum(output.response_mask) for output in outputs)
        return rows

    async def _reward(self, outputs: list[Any], row: dict[str, Any]) -> float | None:
        """Return a sample's reward.

        A method that needs no reward still logs one where there is one, and trains on the rows that have none.
        """
        scorer, optional = self._worker.scorer, not self._method.needs_reward
        if not optional or outputs[-1].reward_score is not None or has_reward(self._worker.config, row):
            reward = await scorer.score(outputs, row)
            if reward is not None or not optional or self._validating:
                return reward
        outputs[-1].reward_score = 0.0
        return await scorer.score(outputs, row)

    def _seeded(self) -> bool:
        """Whether requests carry a seed. Plain runs go without, as they do in verl."""
        rollout = self._worker.rollout_config
        wanted = self._edited or rollout.full_determinism or rollout.name == "transformers"
        # An asynchronous trainer aborts a request and sends it again, and a seed would then repeat its random numbers.
        return wanted and (self._validating or self._method.config.trainer == "sync")

    async def _tag_if_tied(self, metric: str) -> None:
        """Tag the group if it ties.

        That is found here, where the rewards are, so that the driver need not fetch them while it waits.
        """
        columns = Columns([sample.reported for sample in self.scored], [self._row] * len(self.scored))
        try:
            value = tied_at(as_numbers(metric, columns.outcome(metric, [s.reward for s in self.scored])).tolist())
        except GrpoError as error:
            self._report.fatal = error
            return
        if value is not None:
            await tq.async_kv_put(f"{self._row['uid']}_{self.scored[0].number}_0", "train", tag={TIED_AT: value})
