"""TRL's trainer with a method. TRL's loop runs the steps; this class sets it up and starts each rollout."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from trl.trainer.utils import nanstd, redact_secrets

from grpo_plugins.core.estimation import Estimate
from grpo_plugins.core.method import Method
from grpo_plugins.core.recipe_files import find_recipe, load_recipe, read_yaml
from grpo_plugins.core.sources import refuse_sources
from grpo_plugins.errors import ConfigError, raise_all
from grpo_plugins.hosts.common.outcomes import Row
from grpo_plugins.hosts.common.rollout_plan import plan_rollout
from grpo_plugins.hosts.trl import vllm_engine
from grpo_plugins.hosts.trl.conflicts import Conflicts, loaded_conflicts
from grpo_plugins.hosts.trl.dropout import turn_off_dropout
from grpo_plugins.hosts.trl.learner import AccumulationStep, Learner
from grpo_plugins.hosts.trl.rollout import Rollout
from grpo_plugins.hosts.trl.sampling import Sampling, agreed
from grpo_plugins.hosts.trl.teacher import load_teacher

STATE_KEY = "grpo_plugins"


class GRPOTrainer(Sampling, Learner):
    """`trl.GRPOTrainer`, with the same arguments, and `method`: a recipe's name, a YAML file or a `Method`."""

    _buffered_inputs: list[AccumulationStep] | None
    _step: int

    def __init__(self, *arguments: Any, method: str | Path | Method, **keywords: Any) -> None:
        given = inspect.signature(trl.GRPOTrainer).bind(*arguments, **keywords).arguments
        # A copy, so that the caller can use the same settings with another method.
        given["args"] = args = copy.copy(given.get("args") or trl.GRPOConfig())
        self.method = _with_budget(method, args.max_completion_length)
        raise_all(Conflicts(self.method, args, given).all())

        args.steps_per_generation = args.gradient_accumulation_steps * self.method.config.updates_per_rollout
        args.generation_batch_size = args.per_device_train_batch_size * args.world_size * args.steps_per_generation
        beta = args.beta
        args.beta = float(self.method.declares("reference"))  # TRL prepares a reference only if it is not 0
        super().__init__(**given)
        self.beta = args.beta = beta
        # TRL's loader repeats each prompt this often. `args.num_generations` stays the size that the samplers start at.
        self.num_generations = args.num_generations * self.method.group_factor
        raise_all(loaded_conflicts(self))
        self._had_dropout = turn_off_dropout(self.model)
        if self.ref_model is not None:
            turn_off_dropout(self.ref_model)
        if self.method.declares("teacher"):
            self._teacher = load_teacher(self, self.method.config.teacher)
        if vllm_engine.is_colocated(self):
            vllm_engine.follow_seed(self.vllm_generation, args.seed)
        self.accelerator.print("\n".join(f"grpo-plugins: {line}" for line in self._summary(method)))

    def _summary(self, recipe: str | Path | Method) -> Iterator[str]:
        prompts, updates = (
            self.args.generation_batch_size // self.num_generations,
            self.method.config.updates_per_rollout,
        )
        yield f"a rollout is {prompts} prompts x {self.num_generations} responses, for {updates} optimiser step(s)"
        yield str(self._dead_rows)
        if self._had_dropout:
            yield "dropout is off, since the loss would take its noise for a change of policy"
        if not isinstance(recipe, Method):
            content = read_yaml(find_recipe(recipe))
            if unread := [str(key) for key in content if key not in ("defaults", "grpo")]:
                yield f"GRPOConfig takes the place of the recipe's settings for verl: {', '.join(unread)}"

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        self._buffered_inputs = None  # an earlier call's rollout may be from other weights
        return super().train(*arguments, **keywords)

    def _prepare_inputs(self, generation_batch: list[Row]) -> Any:
        if not self.model.training:
            return super()._prepare_inputs(generation_batch)
        args = self.args
        if self._buffered_inputs is None:  # on resuming, the loader has skipped the batches already trained on
            self._step = 0 if args.ignore_data_skip else self.state.global_step * args.gradient_accumulation_steps
        position = self._step % args.steps_per_generation
        if self._buffered_inputs is None or self._step % (args.steps_per_generation * self.num_iterations) == 0:
            self._buffered_inputs = None  # frees the last rollout before generation needs the memory
            self._buffered_inputs = self._roll_out(generation_batch, position // args.gradient_accumulation_steps)
        return self._buffered_inputs[position]

    def _roll_out(self, repeated_rows: list[Row], current: int) -> list[AccumulationStep]:
        first = -self.accelerator.process_index * len(repeated_rows) % self.num_generations
        self._rollout_number = self._step // (self.args.steps_per_generation * self.num_iterations) + 1
        # Checkpoints keep this dict as JSON, and the method edits it in place.
        saved = self.state.stateful_callbacks.setdefault(STATE_KEY, {"rollouts": 0})
        self.method.state = saved.setdefault("plugins", {})
        # A reward model needs the memory that vLLM frees by sleeping between rounds.
        stays_awake = self.use_vllm and not any(isinstance(reward, torch.nn.Module) for reward in self.reward_funcs)
        with vllm_engine.kept_awake(self.vllm_generation) if stays_awake else nullcontext():
            groups, metrics = self._collect_groups(gather_object(repeated_rows[first :: self.num_generations]))
        rollout = Rollout(groups, self.temperature, self.reward_func_names)
        updates = self.method.config.updates_per_rollout
        step, seed = self._rollout_number, self.args.seed
        plan = agreed(plan_rollout(self.method, rollout.rows, updates, self._dead_rows.on, step, seed))
        self.method.state.update(plan.estimate.state)  # the first process's
        metrics |= plan.metrics | {"grpo/sampled_entropy": rollout.sampled_entropy}
        self._log_rollout(rollout, plan.estimate, metrics)
        return self._lay_out(rollout, plan, current)

    def _log_rollout(self, rollout: Rollout, estimate: Estimate, ours: dict[str, float]) -> None:
        """Log our metrics, and those that TRL logs where it computes its own advantages."""
        metrics = self._metrics["train"]
        by_function = torch.tensor([response.rewards for response in rollout.responses]).T
        theirs = {"reward": rollout.rows.rewards.nanmean(), "reward_std": nanstd(rollout.rows.rewards)}
        for name, rewards in zip(self.reward_func_names, by_function, strict=True):
            theirs |= {f"rewards/{name}/mean": rewards.nanmean(), f"rewards/{name}/std": nanstd(rewards)}
            self._logs["rewards"][name].extend(rewards.tolist())
        for name, value in {**theirs, **ours, "frac_reward_zero_std": ours["grpo/tied_share"]}.items():
            metrics[name].append(float(value))

        reported = gather_object([dict(self._pending_metrics)])
        self._pending_metrics.clear()
        for name in {name for part in reported for name in part}:
            values = [float(value) for part in reported for value in part.get(name, ())]
            metrics[name].append(sum(values) / len(values))

        state = self.state.stateful_callbacks[STATE_KEY]
        state["rollouts"] += int(ours["grpo/rollouts"])
        metrics["grpo/rollouts_total"] = [state["rollouts"]]

        self._logs["advantages"].extend(estimate.advantages.tolist())
        if self.log_completions:
            for prompt, completion in filter(None, (response.text for response in rollout.responses)):
                self._logs["prompt"].append(prompt)
                self._logs["completion"].append(completion)
            for name in {*self._logs["extra"], *(name for response in rollout.responses for name in response.columns)}:
                self._logs["extra"][name].extend(redact_secrets([r.columns.get(name) for r in rollout.responses]))


def _with_budget(method: str | Path | Method, budget: int | None) -> Method:
    if isinstance(method, str | Path):
        instead = "mix the data with datasets.interleave_datasets, and let each reward return None for the others' rows"
        refuse_sources(load_recipe(method), "TRL", instead)
        return Method.from_recipe(method, response_budget=budget)
    if not isinstance(method, Method):
        raise ConfigError(f"method must be a recipe's name, a YAML file or a Method, not {type(method).__name__}.")
    method = copy.copy(method)
    method.response_budget = method.response_budget or budget
    return method
