"""What TRL cannot do, and its settings that would defeat the method or that the method would silently override."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any

from datasets import Dataset
from trl import GRPOConfig

from grpo_plugins.api.draws import Prompt
from grpo_plugins.core.method import Method
from grpo_plugins.hosts.common import rules
from grpo_plugins.hosts.common.outcomes import as_messages, prompt_columns

# GRPOConfig does not record what was passed to it, so a setting at its default counts as not chosen.
DEFAULTS = {field.name: field.default for field in fields(GRPOConfig)}
LOSS_TYPES = {"seq-mean-token-mean": "grpo", "seq-mean-token-sum-norm": "dr_grpo"}
OWN_GENERATION = ("tools", "environment_factory", "rollout_func")
GENERATION_KEYS = {
    "temperature": "Use GRPOConfig.temperature, which scoring follows too, or grpo.samplers.",
    "seed": "It would make a group's responses equal. Use GRPOConfig.seed.",
    **dict.fromkeys(("max_new_tokens", "max_length", "max_tokens"), "Use max_completion_length."),
    **dict.fromkeys(("n", "num_return_sequences"), "Use num_generations."),
    **dict.fromkeys(("eos_token_id", "stop_strings"), "Set the model's generation_config.eos_token_id."),
    **dict.fromkeys(
        ("do_sample", "num_beams", "prompt_lookup_num_tokens", "assistant_early_exit"),
        "Each response must be sampled, one token at a time.",
    ),
}


class Conflicts:
    """Compares TRL's settings with the method. `given` holds the trainer's other arguments, by name."""

    def __init__(self, method: Method, args: GRPOConfig, given: Mapping[str, Any]) -> None:
        self.method, self.args, self.given = method, args, given
        self.grpo = method.config

    def all(self) -> list[str]:
        checks = (self._host, self._estimator, self._loss, self._kl, self._batches, self._data, self._sampling)
        return [problem for check in (*checks, self._samplers_data, self._vllm) for problem in check()]

    def _expect(self, name: str, allowed: Collection[Any], fix: str) -> Iterator[str]:
        value = getattr(self.args, name)
        if value != DEFAULTS[name] and value not in allowed:
            yield f"{name}={value!r} conflicts with the method. {fix}"

    def _host(self) -> Iterator[str]:
        yield from rules.verl_only_problems(self.method, "TRL")
        yield from rules.row_share_problems(self.method, bool(self.args.entropy_coef))
        if (readers := self.method.parts.declaring("teacher")) and not self.grpo.teacher.model:
            yield f"{readers[0]} needs a teacher. Name a model as grpo.teacher.model, in a recipe file or a Method."
        for name in OWN_GENERATION:
            if self.given.get(name):
                yield f"{name} is not supported: the method samples one turn for each draw."

    def _estimator(self) -> Iterator[str]:
        estimator = self.method.parts.estimator
        assert estimator is not None
        scales = ["none"] if estimator.traits.divides_by_std is False else []
        yield from self._expect("scale_rewards", scales, "Use grpo.estimator.")
        yield from self._expect("multi_objective_aggregation", [], "grpo.estimator gets the rewards' weighted sum.")
        masked = any(shaper.traits.masks_truncated for shaper in self.method.parts.shapers)
        yield from self._expect("mask_truncated_completions", [masked], "Add mask_truncated to grpo.shapers.")

    def _loss(self) -> Iterator[str]:
        loss = self.method.parts.loss
        assert loss is not None
        plain_ppo = loss.traits.plain_ppo and not self.grpo.length_normalizer
        same = [LOSS_TYPES.get(self.grpo.aggregation)] if plain_ppo else []
        yield from self._expect("loss_type", same, "Use grpo.loss and grpo.aggregation.")
        # Without epsilon_high, epsilon stands for both bounds.
        lower = ["low", "high"] if self.args.epsilon_high is None else ["low"]
        for name, bounds in {"epsilon": lower, "epsilon_high": ["high"], "delta": ["dual"]}.items():
            yield from self._expect(name, [rules.clip_value(self.method, *bounds)], f"Use grpo.options.{loss.name}.")
        for name in ("importance_sampling_level", "top_entropy_quantile", "off_policy_mask_threshold"):
            yield from self._expect(name, [], "It belongs to TRL's loss, which grpo.loss replaces.")
        yield from self._expect("neftune_noise_alpha", [], "The loss would take its noise for a change of policy.")
        yield from self._expect("use_adaptive_entropy", [], "Use a constant entropy_coef.")
        yield from rules.on_policy_problems(self.method, self.grpo.updates_per_rollout * self.args.num_iterations)

    def _kl(self) -> Iterator[str]:
        fix = f"Use grpo.options.{self.grpo.kl}." if self.grpo.kl else "Use grpo.kl=k3."
        yield from self._expect("beta", [rules.k3_beta(self.method)], fix)
        if not self.method.declares("reference"):
            yield from self._expect("sync_ref_model", [], "It has no KL term, so there is no reference model.")

    def _batches(self) -> Iterator[str]:
        args, updates = self.args, self.grpo.updates_per_rollout
        steps = args.gradient_accumulation_steps
        if args.steps_per_generation not in (steps, steps * updates):
            yield (
                f"steps_per_generation={args.steps_per_generation} (generation_batch_size={args.generation_batch_size})"
                f" conflicts with grpo.updates_per_rollout={updates}, which makes it {steps * updates}. Remove it."
            )
        if (rows := step_rows(args)) % (group := args.num_generations * self.method.group_factor):
            yield (
                f"An optimiser step takes {rows} responses (per_device_train_batch_size x gradient_accumulation_steps x"
                f" processes). That must be a multiple of a prompt's {group} responses "
                f"(num_generations={args.num_generations} x {self.method.group_factor} from grpo.samplers)."
            )
        if args.max_completion_length is None:
            yield "max_completion_length=None leaves the method with no response budget. Set it."
        elif self.method.response_budget != args.max_completion_length:
            yield (
                f"max_completion_length={args.max_completion_length} conflicts with the Method's "
                f"response_budget={self.method.response_budget}. Build the Method without one."
            )

    def _data(self) -> Iterator[str]:
        data, dynamic = self.given.get("train_dataset"), self.grpo.dynamic_sampling
        if {"image", "images"} & set(getattr(data, "column_names", None) or ()):
            yield "train_dataset has images, which are not supported."
        if dynamic or self.method.declares("columns"):
            yield from self._expect("remove_unused_columns", [], "It reads the data set's columns.")
        if dynamic:
            fix = "grpo.dynamic_sampling replaces tied prompts with random ones from train_dataset."
            yield from self._expect("shuffle_dataset", [], fix)
            if not isinstance(data, Dataset):
                yield f"{fix} That needs a Dataset, not {type(data).__name__}."
        group = self.args.num_generations * self.method.group_factor
        prompts = step_rows(self.args) // group * self.grpo.updates_per_rollout
        if isinstance(data, Dataset) and len(data) < prompts:
            yield f"train_dataset has {len(data)} rows, but one rollout takes {prompts} prompts."

    def _samplers_data(self) -> Iterator[str]:
        data = self.given.get("train_dataset")
        if not (isinstance(data, Dataset) and len(data) and self.method.parts.samplers):
            return
        if missing := list(rules.column_problems(self.method, prompt_columns(data[0]), None)):
            yield from missing
        else:
            prompts = (Prompt(as_messages(row.get("prompt")), 1, columns=prompt_columns(row)) for row in data)
            yield from rules.rewording_problems(self.method, prompts, "train_dataset")

    def _sampling(self) -> Iterator[str]:
        size = self.args.num_generations
        yield from rules.temperature_problems("temperature", self.args.temperature)
        yield from rules.group_problems(self.method, f"num_generations={size}", size * self.method.group_factor)
        for key in sorted(GENERATION_KEYS.keys() & (self.args.generation_kwargs or {})):
            yield f"generation_kwargs[{key!r}] conflicts with the method. {GENERATION_KEYS[key]}"
        fix = "It takes no temperature or seed per response, and returns no log-probs. Use vLLM or plain generation."
        yield from self._expect("use_transformers_continuous_batching", [], fix)

    def _vllm(self) -> Iterator[str]:
        if not self.args.use_vllm:
            return
        if self.args.vllm_importance_sampling_correction:
            yield (
                "vllm_importance_sampling_correction=True, TRL's default, belongs to TRL's loss, which grpo.loss "
                "replaces. Set it to False. To correct for the sampler, use grpo.rollout_weight_cap."
            )
        if self.method.reads_sampler and self.args.vllm_mode == "server":
            yield (
                "vllm_mode='server' may return log-probs from before the temperature, which would make the rollout "
                "weight wrong (grpo.rollout_weight_cap, implied by several temperatures). Use vllm_mode='colocate'."
            )


def step_rows(args: GRPOConfig) -> int:
    """Responses in one optimiser step."""
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def loaded_conflicts(trainer: Any) -> list[str]:
    """What shows only once TRL has loaded the model and read the launcher's settings."""
    problems = []
    if trainer.aux_loss_enabled:
        problems.append(
            f"router_aux_loss_coef={trainer.router_aux_loss_coef} adds a load-balancing loss that depends on how rows "
            "fall into micro-batches. Set router_aux_loss_coef=0."
        )
    if trainer._tp_size > 1:
        problems.append(f"Tensor parallelism (tp_size={trainer._tp_size}) is not supported.")
    return problems
