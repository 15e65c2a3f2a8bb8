"""The file for --train.agent_func_path: runs the samplers around OpenRLHF's own single-turn executor."""

import asyncio
import copy
import logging
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from openrlhf.utils.agent import AgentExecutorBase, SingleTurnAgentExecutor

from grpo_plugins.api.draws import Draw
from grpo_plugins.errors import ConfigError, DataError, GrpoError
from grpo_plugins.hosts.common.outcomes import UNSCORED, accuracy
from grpo_plugins.hosts.openrlhf.prompts import chat_text, sampler_view, token_ids
from grpo_plugins.hosts.openrlhf.records import Outcome, Request
from grpo_plugins.hosts.openrlhf.scoring import Query
from grpo_plugins.rewards.reasoning import ANSWER_KEY, answer_from_tokens
from grpo_plugins.rewards.verl_form import with_row

logger = logging.getLogger("grpo_plugins.openrlhf")


class AgentExecutor(AgentExecutorBase):
    """Samples one response for OpenRLHF.

    OpenRLHF asks for each response on its own, but with one label object per group. So the first call samples the whole
    group, and each call returns one of its rows.
    """

    def __init__(self) -> None:
        self._groups: dict[int, tuple[asyncio.Task[list[dict]], Iterator[int]]] = {}

    async def execute(
        self,
        prompt: str,
        label: Any,
        sampling_params: Any,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: Any,
        images: Any = None,
    ) -> dict:
        if not isinstance(label, Request):
            raise ConfigError("This agent needs a recipe's hooks. `grpo-plugins openrlhf flags` prints the flags.")
        group = _GroupSampler(prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine)
        if not label.training:
            return await group.sample(Draw())
        if id(label) not in self._groups:
            self._groups[id(label)] = asyncio.create_task(group.sample_all()), iter(range(label.run.rows_per_prompt))
        rows, numbers = self._groups[id(label)]
        number = next(numbers)
        if number == label.run.rows_per_prompt - 1:
            del self._groups[id(label)]
        return (await rows)[number]


@cache
def _stock_executor(*reward_urls: str) -> Any:
    return SingleTurnAgentExecutor(list(reward_urls))


class _GroupSampler:
    def __init__(self, text: str, request: Request, params: Any, max_length: int, tokenizer: Any, engine: Any) -> None:
        self.text, self.request, self.params, self.max_length = text, request, params, max_length
        self.tokenizer, self.engine = tokenizer, engine
        self.method = request.run.method

    async def sample_all(self) -> list[dict]:
        prompt = sampler_view(self.request, self.tokenizer)
        wanted = self.request.run.rows_per_prompt
        rows: list[dict] = []
        while (draws := self.method.draws(prompt)) and len(rows) + len(draws) <= wanted:
            rows += await asyncio.gather(*map(self.sample, draws))
            prompt.results = [(row["label"].draw, row["label"].reward) for row in rows]
        if draws or len(rows) < wanted:
            raise ConfigError(
                f"grpo.samplers={self.method.config.samplers} asked for {len(rows) + len(draws)} responses to a "
                f"prompt, but OpenRLHF takes exactly --rollout.n_samples_per_prompt={wanted} for each."
            )
        for row in rows:
            row["label"].reports = prompt.reports
        return rows

    async def sample(self, draw: Draw) -> dict:
        params = copy.deepcopy(self.params)
        if draw.temperature is not None:
            params.temperature = draw.temperature
        if self.method.draw_samplers:  # a seed per request slows vLLM's sampler, so plain runs go without
            params.seed = draw.seed
        text = self.text if draw.messages is None else chat_text(self.tokenizer, draw.messages)
        row = await _stock_executor().execute(text, None, params, self.max_length, self.tokenizer, self.engine)
        if draw.messages is not None and self.method.declares("anchored"):
            self._anchor(row)

        reward, failure, extras = None, None, dict[str, float]()
        try:
            reward, extras = await self._score(row)
        except GrpoError:
            raise
        except Exception as error:  # costs this row only; the trainer decides whether the run can go on
            logger.exception("The reward function failed")
            failure = f"{type(error).__name__}: {error}"[:500]
        if reward is None:
            failure = failure or UNSCORED
        outcome = Outcome(self.request.position, draw, reward, failure, extras, self.request.columns)
        # OpenRLHF needs a number for its logs and its evaluation. Training reads the outcome.
        return row | {"label": outcome, "reward": reward or 0.0, "scores": accuracy(extras.get("acc"), reward) or 0.0}

    def _anchor(self, row: dict) -> None:
        """Put the original prompt in front of the response."""
        [(start, end)], [original] = row["action_ranges"], token_ids(self.tokenizer, [self.text])
        row["prompt"] = self.text
        row["observation_tokens"] = original + row["observation_tokens"][start:]
        row["action_ranges"] = [(len(original), len(original) + end - start)]
        if row["rollout_log_probs"] is not None:
            row["rollout_log_probs"] = [0.0] * len(original) + row["rollout_log_probs"][start:]

    async def _score(self, row: dict) -> tuple[float | None, dict[str, Any]]:
        """Score a row as the stock executor does, but without hiding the cause of a failure."""
        tokens, [(start, _)] = row["observation_tokens"], row["action_ranges"]
        query = Query(self.tokenizer.decode(tokens, skip_special_tokens=False))
        answer = answer_from_tokens(self.tokenizer, tokens[:start], tokens[start:])
        query.response = self.tokenizer.decode(tokens[start:], skip_special_tokens=True)
        query.extra_info = with_row({ANSWER_KEY: answer}, self.request.messages, self.request.columns, tokens[start:])
        scorer = _stock_executor(*self.request.run.reward_urls)
        fetch = scorer._fetch_rewards_via_func if scorer.reward_func else scorer._fetch_rewards_via_http
        [result] = await fetch([query], [row["prompt"]], [self.request.label])
        reward = _number((result or {}).get("rewards"))
        if math.isnan(reward):
            return None, {}
        if math.isinf(reward):
            raise DataError(f"The reward is {reward} for a response to {self.text!r:.200}.")
        extras = {"acc": result.get("scores"), **(result.get("extra_logs") or {})}
        for_loss = {name for part in self.method.loss_parts for name in part.traits.columns}
        per_token = {name: value for name, value in extras.items() if name in for_loss and isinstance(value, list)}
        numbers = {name: _number(value) for name, value in extras.items() if name not in per_token}
        return reward, per_token | {name: number for name, number in numbers.items() if not math.isnan(number)}


def _number(value: Any) -> float:
    """Return a reward as a float. A reward function gives a number, or a list or tensor of one."""
    [value] = value if isinstance(value, list) else [value]
    return math.nan if value is None else float(value)
