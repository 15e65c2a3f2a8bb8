"""Runs the samplers and dynamic sampling around TRL's generation and reward functions."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object, is_peft_model
from trl import GRPOTrainer
from trl.trainer.utils import redact_secrets

from grpo_plugins.api.draws import Draw, Prompt, derive_seed
from grpo_plugins.core.method import Method
from grpo_plugins.errors import DataError, PluginError
from grpo_plugins.hosts.common.metrics import mean_reports
from grpo_plugins.hosts.common.outcomes import (
    UNSCORED,
    Row,
    as_messages,
    prompt_columns,
    stop_if_most_failed,
    unfilled_batch,
)
from grpo_plugins.hosts.trl import vllm_engine
from grpo_plugins.hosts.trl.decoding import DrawDecoder
from grpo_plugins.hosts.trl.reward_columns import one_value_a_row
from grpo_plugins.hosts.trl.rollout import Response, SampledPrompt

T = TypeVar("T")


def agreed(value: T) -> T:
    """Return the first process's value.

    TRL seeds each process differently, so a plugin that uses chance would diverge.
    """
    return broadcast_object_list([value])[0]


class Sampling(GRPOTrainer):
    method: Method
    _rollout_number: int
    _draws: Sequence[Draw] = ()
    """This process's draws, while TRL generates them."""

    def _collect_groups(self, rows: list[Row]) -> tuple[list[SampledPrompt], dict[str, float]]:
        """One scored group per row, and the metrics of everything that was sampled for them."""
        sampled = groups = self._sample_groups(rows, first_position=0)
        rewards = [reward for group in groups for _, reward in group.prompt.results]
        if not rewards:
            raise PluginError("grpo.samplers asked for no response to any prompt.")
        stop_if_most_failed(Counter({UNSCORED: rewards.count(None)}), len(rewards))
        metrics: dict[str, float] = {}
        if self.method.config.dynamic_sampling:
            sampled, mixed = self._replace_ties(groups)
            metrics["grpo/filtered_share"] = 1 - len(mixed) / len(sampled)
            groups = mixed[: len(rows)]
        metrics |= mean_reports(group.prompt.reports for group in sampled)
        return groups, metrics | {"grpo/rollouts": sum(len(group.responses) for group in sampled)}

    def _replace_ties(self, first_round: list[SampledPrompt]) -> tuple[list[SampledPrompt], list[SampledPrompt]]:
        """Replace tied groups, and return every group sampled and the mixed ones.

        The added prompts depend only on the seed and the step.
        """
        dynamic, data, wanted = self.method.config.dynamic_sampling, self.train_dataset, len(first_round)
        assert dynamic is not None
        chance = random.Random(derive_seed(self.args.seed, self.state.global_step, "refill"))
        budget = dynamic.max_rounds * wanted
        spare = chance.sample(range(len(data)), min(budget, len(data)))
        sampled, mixed = list(first_round), [group for group in first_round if group.tied_at(dynamic.metric) is None]
        while missing := max(wanted - len(mixed), 0):
            if len(sampled) >= budget:
                ties = [value for group in sampled if (value := group.tied_at(dynamic.metric)) is not None]
                raise unfilled_batch(dynamic, ties, len(mixed), wanted)
            # A round takes as long as its longest response, so ask for what should fill the batch in one.
            count = min(math.ceil(missing * len(sampled) / max(len(mixed), 1)), wanted, budget - len(sampled))
            start = len(sampled) - wanted
            rows = [data[spare[number % len(spare)]] for number in range(start, start + count)]
            groups = self._sample_groups(rows, first_position=len(sampled))
            sampled += groups
            mixed += [group for group in groups if group.tied_at(dynamic.metric) is None]
        return sampled, mixed

    def _sample_groups(self, rows: list[Row], first_position: int) -> list[SampledPrompt]:
        groups = []
        for position, row in enumerate(rows, start=first_position):
            if not row.get("prompt"):
                raise DataError("A row of train_dataset has no 'prompt'.")
            messages = as_messages(row["prompt"])
            seed = derive_seed(self.args.seed, self.state.global_step, position)
            groups.append(SampledPrompt(Prompt(messages, self.args.num_generations, seed, prompt_columns(row)), row))

        unfinished = groups
        while unfinished:
            rounds = agreed([self.method.draws(group.prompt, step=self._rollout_number) for group in unfinished])
            requests = [(group, draw) for group, draws in zip(unfinished, rounds, strict=True) for draw in draws]
            for (group, draw), response in zip(requests, self._respond(requests), strict=True):
                group.responses.append(response)
                group.prompt.results.append((draw, None if math.isnan(response.reward) else response.reward))
            unfinished = [group for group, draws in zip(unfinished, rounds, strict=True) if draws]
        return groups

    def _respond(self, requests: list[tuple[SampledPrompt, Draw]]) -> list[Response]:
        calls = defaultdict(list)
        on_server = self.use_vllm and not vllm_engine.is_colocated(self)
        for number, (_, draw) in enumerate(requests):
            # TRL gives a vLLM server one temperature per call.
            calls[draw.temperature if on_server else None].append(number)
        responses: dict[int, Response] = {}
        for numbers in calls.values():
            responses |= zip(numbers, self._respond_at_once([requests[number] for number in numbers]), strict=True)
        return [responses[number] for number in range(len(requests))]

    def _respond_at_once(self, requests: list[tuple[SampledPrompt, Draw]]) -> list[Response]:
        # TRL gathers tensors of one size, so the last processes may repeat a request.
        share = math.ceil(len(requests) / self.accelerator.num_processes)
        start = self.accelerator.process_index * share
        mine = [requests[number % len(requests)] for number in range(start, start + share)]
        rows, draws = [group.row for group, _ in mine], [draw for _, draw in mine]
        originals = [row["prompt"] for row in rows]
        if any(draw.messages for _, draw in requests) and isinstance(originals[0], str):
            raise DataError("A sampler rewords messages, so the column 'prompt' must hold message lists, not text.")
        prompts = [draw.messages or original for draw, original in zip(draws, originals, strict=True)]

        self._draws = draws
        try:
            prompt_ids, ids, _, completions, log_probs, _, _, images = self._generate(prompts)
        finally:
            self._draws = ()
        if images:
            raise DataError("A prompt has an image, which is not supported.")
        truncated = list(map(self._was_cut_off, prompt_ids, ids))
        if self.method.declares("anchored"):
            prompts, prompt_ids = originals, self._tokenize_prompts(originals)[0]

        by_function = self._calculate_rewards(rows, prompts, completions, ids).cpu()
        rewards = (by_function * self.reward_weights).nansum(1).masked_fill(by_function.isnan().all(1), math.nan)
        columns = dict(self._pending_extra_logs)
        self._pending_extra_logs.clear()
        texts = redact_secrets([prompts, completions]) if self.log_completions else None
        found = [
            {
                "prompt_ids": np.array(prompt_ids[number], dtype=np.int32),
                "ids": np.array(ids[number], dtype=np.int32),
                "log_probs": np.array(log_probs[number], dtype=np.float32),
                "truncated": truncated[number],
                "columns": {name: values[number] for name, values in columns.items()},
                "text": (texts[0][number], texts[1][number]) if texts else None,
            }
            for number in range(share)
        ]
        everyone = zip(requests, rewards.tolist(), by_function.tolist(), gather_object(found), strict=False)
        return [Response(draw, reward=reward, rewards=each, **fields) for (_, draw), reward, each, fields in everyone]

    def _was_cut_off(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> bool:
        """Whether a response was cut off, by its budget or by vLLM's context.

        A server does not tell us of the second.
        """
        options = self.args.generation_kwargs or {}
        if ids[-1] in [*self.eos_token_ids, *(options.get("stop_token_ids") or ())]:
            return False
        if not options.get("stop"):
            return True
        # A stop string leaves no end token either.
        return len(ids) == self.max_completion_length or len(prompt_ids) + len(ids) == self.args.vllm_max_model_length

    def _calculate_rewards(self, inputs: list, prompts: list, completions: list, completion_ids_list: list) -> Any:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        read = {column for part in self.method.parts.all() for column in part.traits.columns}
        if dynamic := self.method.config.dynamic_sampling:
            read.add(dynamic.metric)
        self._pending_extra_logs.update(one_value_a_row(self._pending_extra_logs, len(prompts), read))
        return rewards

    def _generate_single_turn(self, prompt_ids: list, images: Any, num_generations: int) -> tuple:
        if not self._draws:  # evaluation
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        if vllm_engine.is_colocated(self):
            # A seed per request slows vLLM's sampler, so plain runs go without.
            with vllm_engine.settings_per_draw(self.vllm_generation, self._draws, bool(self.method.parts.samplers)):
                return super()._generate_single_turn(prompt_ids, images, 1)
        if self.use_vllm:
            # With more than one generation, the server would be sent only every n-th prompt.
            with vllm_engine.at_temperature(self.vllm_generation, self._draws[0].temperature or self.temperature):
                return super()._generate_single_turn(prompt_ids, images, 1)
        decoder = DrawDecoder(self._draws, self.temperature, self.max_completion_length)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        with decoder.attached(model.get_base_model() if is_peft_model(model) else model):
            ids, _, _ = super()._generate_single_turn(prompt_ids, images, 1)
        return ids, decoder.log_probs(ids), None
