"""OpenRLHF flags that would defeat the method, or that the method would silently override."""

from collections.abc import Collection, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from grpo_plugins.core.method import Method
from grpo_plugins.hosts.common import rules
from grpo_plugins.hosts.openrlhf.flags import needed_flags, show, size_problems, unsupported

_ESTIMATOR, _KL, _CAP = "Use grpo.estimator.", "Use grpo.kl.", "Use grpo.rollout_weight_cap."
_LOSS = "Use grpo.loss and its options."
_RULE = "Recipes take their reward from --reward.remote_url."

# Flag: (OpenRLHF's default, what to do instead). A flag at its default was not chosen, unless it was typed.
REPLACED: dict[str, tuple[Any, str]] = {
    "actor.eps_clip": (0.2, _LOSS),
    "actor.eps_clip_low_high": (None, _LOSS),
    "actor.dual_clip": (None, _LOSS),
    "actor.policy_loss_type": ("ppo", _LOSS),
    "actor.loss_agg_mode": ("token-mean", "Use grpo.aggregation."),
    "algo.advantage.gamma": (1, _ESTIMATOR),
    "algo.advantage.lambd": (1, _ESTIMATOR),
    "algo.advantage.no_std_norm": (False, "Use grpo.estimator=dr_grpo."),
    "algo.advantage.is_correction_mode": ("mask", _CAP),
    "algo.advantage.is_correction_gating": ("ratio", _CAP),
    "algo.advantage.is_correction_threshold": ([0.5, 5.0], _CAP),
    "algo.kl.estimator": ("k1", _KL),
    "algo.kl.target": (None, _KL),
    "algo.kl.horizon": (10000, _KL),
    "algo.kl.unbiased_gradient": (False, _KL),
    "algo.dynamic_filtering_range": ((0, 1), "grpo.dynamic_sampling drops exactly the tied groups."),
    "reward.clip_range": ((-10, 10), "Rewards are not clipped. Use grpo.shapers."),
    "reward.overlong_buffer_len": (None, "Use the shaper overlong."),
    "reward.overlong_penalty_factor": (1, "Use the shaper overlong."),
    "reward.stop_properly_penalty_coef": (None, "Use grpo.shapers, such as mask_truncated."),
    "reward.model_name_or_path": (None, _RULE),
    "reward.normalize_enable": (False, _RULE),
    "critic.model_name_or_path": (None, "grpo.estimator takes the critic's place."),
    "critic.freezing_steps": (-1, "There is no critic to warm up."),
    "train.async_enable": (False, "Recipes need OpenRLHF's synchronous trainer."),
    "data.max_images_per_prompt": (0, "Recipes take only text on OpenRLHF."),
    "rollout.vllm_generate_batch_size": (None, "Each step samples --rollout.batch_size prompts."),
}


def conflicts(args: Any, method: Method, typed: Collection[str]) -> list[str]:
    """Return every conflict between the flags and the method.

    `args` is as parsed, before OpenRLHF derives anything. `typed` holds the flags on the command line.
    """
    return [*unsupported(method), *_overlaps(args, method, typed), *_inputs(args, method), *_sizes(args, method)]


def _overlaps(args: Any, method: Method, typed: Collection[str]) -> Iterator[str]:
    needed = needed_flags(method)
    for flag, (wanted, why) in needed.items():
        value = attrgetter(flag)(args)
        same_file = flag.endswith("_path") and value and Path(value).resolve() == Path(wanted).resolve()
        if value != wanted and not same_file:
            yield f"The recipe needs {' '.join(show(flag, wanted)) or f'--{flag} left out'}. {why}"
    agreeing = _agreeing(args, method)
    for flag, (default, fix) in REPLACED.items():
        value = attrgetter(flag)(args)
        chosen = value != default or f"--{flag}" in typed
        if chosen and flag not in needed and value != agreeing.get(flag):
            yield f"{' '.join(show(flag, value))} conflicts with the recipe. {fix}"


def _agreeing(args: Any, method: Method) -> dict[str, Any]:
    """The values with which a replaced flag says what the method does anyway."""
    estimator, loss = method.parts.estimator, method.parts.loss
    assert estimator is not None and loss is not None
    return {
        "actor.loss_agg_mode": method.config.aggregation,
        "actor.policy_loss_type": "ppo" if loss.traits.plain_ppo else loss.traits.implements,
        "actor.eps_clip": rules.clip_value(method, "low", "high"),
        "actor.eps_clip_low_high": [rules.clip_value(method, "low"), rules.clip_value(method, "high")],
        "actor.dual_clip": rules.clip_value(method, "dual"),
        "algo.advantage.gamma": 1,
        "algo.advantage.lambd": 1,
        "algo.advantage.no_std_norm": estimator.traits.divides_by_std is False,
        "algo.kl.estimator": "k3" if method.parts.kl else None,
        "rollout.vllm_generate_batch_size": args.rollout.batch_size,
    }


def _inputs(args: Any, method: Method) -> Iterator[str]:
    urls = (args.reward.remote_url or "").split(",")
    if not args.reward.remote_url:
        yield "--reward.remote_url must name a reward file or server. `grpo-plugins openrlhf flags --task` gives ours."
    elif urls[0].endswith(".py") and not Path(urls[0]).is_file():
        yield f"--reward.remote_url: there is no file {urls[0]}."
    elif len(urls) > 1 and any(url.endswith(".py") for url in urls):
        yield "--reward.remote_url takes one reward file, or several servers."
    if args.data.label_key in (None, args.data.input_key):
        yield "--data.label_key must name a column other than the prompt's: reward_model, in a file from `prepare`."
    if method.parts.samplers and not args.data.apply_chat_template:
        yield "grpo.samplers work on messages, so they need --data.apply_chat_template."
    if args.data.apply_chat_template and args.data.input_template:
        yield "--data.input_template has no effect with --data.apply_chat_template. Remove one."
    if method.declares("entropy") and args.actor.entropy_coef is None:
        yield "The loss reads the entropy, which OpenRLHF computes only with --actor.entropy_coef. Pass 0."
    yield from rules.temperature_problems("--rollout.temperature", args.rollout.temperature)


def _sizes(args: Any, method: Method) -> Iterator[str]:
    rollout, train, updates = args.rollout, args.train, method.config.updates_per_rollout
    if not 0 < (rollout.max_new_tokens or 0) < args.data.max_len:
        yield f"--rollout.max_new_tokens, the response budget, must be set, below --data.max_len {args.data.max_len}."
    yield from size_problems(method, rollout.batch_size, rollout.n_samples_per_prompt)
    yield from rules.on_policy_problems(method, updates * train.max_epochs)
    wanted = rollout.batch_size * rollout.n_samples_per_prompt // updates
    ranks = args.actor.num_nodes * args.actor.num_gpus_per_node
    ranks //= max(args.ds.ring_attn_size * args.ds.tensor_parallel_size, 1)
    micro = 1 if train.dynamic_batch_enable else train.micro_batch_size
    if train.batch_size != wanted:
        yield (
            f"--train.batch_size {train.batch_size} must be {wanted}: --rollout.batch_size x "
            f"--rollout.n_samples_per_prompt / grpo.updates_per_rollout={updates}."
        )
    elif ranks * micro < 1 or wanted % (ranks * micro):
        per_rank = "" if train.dynamic_batch_enable else f" x --train.micro_batch_size {micro}"
        yield f"--train.batch_size {wanted} must be a multiple of {ranks} data-parallel rank(s){per_rank}."
