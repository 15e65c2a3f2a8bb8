"""Our learner on verl's Megatron engine, and on its FSDP engine with the same model and rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import ray
import torch
from engines.family_cases import EXPERTS
from engines.rebuilding import rebuilt
from engines.recording import all_tied, learn
from support.gradient_cases import ACTOR, BATCHING, make_rows
from support.models import random_model, save_setup

MEGATRON = f"{ACTOR}.megatron"
MACHINE = [f"hydra.searchpath=[file://{Path(__file__).parent / 'conf'}]", "+machine=megatron_cpu"]
FLOAT32 = [
    f"actor_rollout_ref.{role}.megatron._target_=engines.megatron_cpu.Float32Config" for role in ("actor", "ref")
]
# With so large an epsilon, Adam's step is nearly linear in the gradient, and does not magnify rounding errors.
ADAM = {
    "fsdp": [f"+{ACTOR}.optim.override_optimizer_config={{eps:1.0}}"],
    "megatron": [f"+{ACTOR}.optim.override_optimizer_config.adam_eps=1.0"],
}
MODELS = {
    "llama": lambda: random_model(num_hidden_layers=4),
    "qwen3": lambda: random_model("qwen3", tie_word_embeddings=True),
    "qwen3_moe": lambda: random_model("qwen3_moe", **EXPERTS),
}
METHODS = {
    "abc_static": ["grpo.loss=abc", "grpo.aggregation=token-mean", "grpo.updates_per_rollout=4", *BATCHING["static"]],
    "kl_cap_entropy": [
        "grpo.kl=kl_by_sign",
        "grpo.rollout_weight_cap=2",
        "grpo.updates_per_rollout=2",
        f"{ACTOR}.entropy_coeff=0.1",
    ],
    "own_temperature": [
        "grpo.samplers=[multi_temperature]",
        "grpo.options.multi_temperature.own_temperature=true",
        "grpo.aggregation=prompt-mean",
        "grpo.updates_per_rollout=4",
    ],
}


@dataclass
class Layout:
    flags: list = field(default_factory=list)
    model: str = "llama"
    thorough: bool = False
    """Every method, with skipping on and off. Otherwise one method, with skipping on."""

    def cases(self):
        if self.thorough:
            return [(method, skipping) for method in METHODS for skipping in (True, False)]
        return [("own_temperature", True)]


def split(kind):
    return f"{MEGATRON}.{kind}_parallel_size=2"


ONE_RANK = {"one_rank": Layout(["trainer.n_gpus_per_node=1"], thorough=True)}
TWO_RANKS = {
    "tensor": Layout([split("tensor_model")], thorough=True),
    "tensor_with_whole_sequences": Layout([split("tensor_model"), f"{MEGATRON}.sequence_parallel=false"], "qwen3"),
    "pipeline": Layout([split("pipeline_model")], thorough=True),
    "data": Layout(),
    "per_token_loss": Layout([f"+{MEGATRON}.override_transformer_config.calculate_per_token_loss=true"]),
    "unpacked": Layout(["actor_rollout_ref.model.use_remove_padding=false"]),
    "virtual_pipeline": Layout([split("pipeline_model"), split("virtual_pipeline_model")]),
    "tied_embeddings_in_a_pipeline": Layout([split("pipeline_model")], "qwen3"),
    "context": Layout([split("context")], "qwen3"),
    "expert": Layout([split("expert_model")], "qwen3_moe"),
}
LAYOUTS = ONE_RANK | TWO_RANKS


def rows_for(model):
    if model != "qwen3":
        return make_rows()
    # Under context parallelism verl rounds each rank's share of the tokens down, which at these lengths costs 1%.
    return [replace(row, prompt=[2, *row.prompt]) if len(row.prompt + row.response) % 2 else row for row in make_rows()]


def fsdp_results(rig, folder, common, model):
    rig = rebuilt(rig, "+machine=cpu", *common, *ADAM["fsdp"], *save_setup(folder / model, MODELS[model]()))
    methods = {method for layout in LAYOUTS.values() if layout.model == model for method, _ in layout.cases()}
    return {
        method: learn(rig, rig.learner(*METHODS[method], "grpo.skip_dead_work=false"), rows_for(model))
        for method in methods
    }


def on_megatron(rig, folder, common, *flags, model="llama"):
    return rebuilt(rig, *MACHINE, *common, *ADAM["megatron"], *save_setup(folder / model, MODELS[model]()), *flags)


def layout_results(rig, folder, common, name):
    layout = LAYOUTS[name]
    rig, rows = on_megatron(rig, folder, common, *FLOAT32, *layout.flags, model=layout.model), rows_for(layout.model)
    results = {"all_tied": learn(rig, rig.learner(), all_tied(rows))}
    for method, skipping in layout.cases():
        results[method, skipping] = learn(rig, rig.learner(*METHODS[method], f"grpo.skip_dead_work={skipping}"), rows)
    return results


def error_for_a_gradient_that_is_not_finite(rig, folder, common):
    """In bfloat16, as users train."""

    def spoil(worker):
        next(worker.engine.module[0].parameters()).register_hook(lambda gradient: gradient * torch.nan)

    rig = on_megatron(rig, folder, common)
    rig.on_workers(spoil)
    try:
        rig.learn(rig.learner(), make_rows())
    except ray.exceptions.RayTaskError as error:
        return str(error.cause)
    return "no error"


def rates_around_a_resume(rig, folder, common):
    """Two rollouts of a linear decay over 10, then two more after a resume that has lengthened it to 20."""
    workers, checkpoint = rig.trainer.actor_rollout_wg, str(folder / "checkpoint")

    def started_for(steps):
        schedule = [f"+{ACTOR}.optim.lr_scheduler_type=linear", f"{ACTOR}.optim.total_training_steps={steps}"]
        return on_megatron(rig, folder, common, *schedule, split("pipeline_model"))

    def two_rates(rig):
        trainer = rig.learner()
        return [float(rig.learn(trainer, make_rows())[0]["actor/lr"]) for _ in range(2)]

    before = two_rates(started_for(10))
    workers.save_checkpoint(checkpoint)
    resumed = started_for(20)
    workers.load_checkpoint(checkpoint)
    return before + two_rates(resumed)
