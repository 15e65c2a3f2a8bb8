"""Short runs of the real TRL trainer. `python -m support.trl_runs FOLDER` is one of two processes that do them all."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import GRPOConfig

from grpo_plugins import Method
from grpo_plugins.api.draws import derive_seed
from grpo_plugins.hosts.trl import GRPOTrainer
from support import host_case
from support.host_case import RECIPES, flat_gradient
from support.plugins import registry_with

STEP_ROWS, BUDGET = 16, 6


def save_reference(folder):
    """TRL loads the reference model from the policy's path."""
    host_case.model("reference").save_pretrained(folder)
    host_case.tokenizer().save_pretrained(folder)
    return folder


def load_policy(folder, role="policy"):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.load_state_dict(host_case.model(role).state_dict())
    return model


def config(folder, **settings):
    defaults = {
        "output_dir": str(Path(folder).parent / "out"),
        "use_cpu": True,
        "bf16": False,
        "num_generations": 4,
        "per_device_train_batch_size": STEP_ROWS,
        "max_completion_length": BUDGET,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return GRPOConfig(**defaults | settings)


def data():
    return Dataset.from_list(host_case.case("grpo").data * 4)


def starts_low(completion_ids, n_constraints, **_):
    """Prompts with one constraint always tie."""
    return [float(ids[0] < 25) if count > 1 else 0.0 for ids, count in zip(completion_ids, n_constraints, strict=True)]


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(flat_gradient(model))


def build(folder, method="grpo", reward=starts_low, trainer_class=GRPOTrainer, given=None, **settings):
    given = {"model": load_policy(folder), "train_dataset": data()} | (given or {})
    trainer = trainer_class(reward_funcs=reward, args=config(folder, **settings), method=method, **given)
    trainer.remove_callback(PrinterCallback)
    return trainer


def trained(trainer, **options):
    trainer.add_callback(recorder := Gradients())
    trainer.train(**options)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {"gradients": torch.stack(recorder.steps), "logs": logs}


def changed(recipe, **keys):
    return Method(Method.from_recipe(recipe).config.model_copy(update=host_case.CHANGES.get(recipe, {}) | keys))


def until_mixed(prompt, draws):
    """One more draw at a time for a tied group, up to seven."""
    rewards = [reward for _, reward in prompt.results]
    if rewards and len(set(rewards)) == 1 and len(rewards) < 7:
        return [replace(prompt.results[0][0], seed=None)]
    return draws


def methods():
    """Name: (method, settings)."""
    in_rounds = Method.from_config({"samplers": ["until_mixed"]}, registry=registry_with(samplers=[until_mixed]))
    return {recipe: (changed(recipe), {}) for recipe in RECIPES} | {
        "ta_grpo": (Method.from_recipe("ta_grpo"), {"num_generations": 2}),
        "in_rounds": (in_rounds, {}),
        "two_passes": (changed("grpo", updates_per_rollout=2, aggregation="prompt-mean"), {"num_iterations": 2}),
        "entropy_bonus": (Method.from_recipe("dr_grpo"), {"entropy_coef": 0.1}),
    }


def two_rollouts(folder, name, rows_per_device, processes=1, skip=True):
    method, settings = methods()[name]
    method.config = method.config.model_copy(update={"skip_dead_work": skip})
    trainer = build(
        folder,
        method,
        per_device_train_batch_size=rows_per_device,
        gradient_accumulation_steps=STEP_ROWS // rows_per_device // processes,
        max_steps=2 * method.config.updates_per_rollout * settings.get("num_iterations", 1),
        **settings,
    )
    return trained(trainer)


class Scripted(GRPOTrainer):
    """Generation returns the case's responses. The weights move from the old ones to the policy after the rollout."""

    def _generate_single_turn(self, prompt_ids, images, num_generations):
        by_seed = {derive_seed(derive_seed(self.args.seed, 0, row.group), row.draw): row for row in self.rows}
        self.drawn = [by_seed[draw.seed] for draw in self._draws]
        assert prompt_ids == [row.sampled_from for row in self.drawn]
        assert [draw.temperature or 1.0 for draw in self._draws] == [row.temperature for row in self.drawn]
        return [row.response for row in self.drawn], [row.rollout_log_probs for row in self.drawn], None

    def _roll_out(self, *arguments):
        steps = super()._roll_out(*arguments)
        self.model.load_state_dict(host_case.model().state_dict())
        return steps


def shared_case(folder, recipe, processes=1):
    """The advantages and gradients of the rollout that every host is compared on."""
    case, method = host_case.case(recipe), changed(recipe, skip_dead_work=False)
    updates = method.config.updates_per_rollout
    trainer = build(
        folder,
        method,
        lambda **_: [row.reward for row in trainer.drawn],
        Scripted,
        {"model": load_policy(folder, "old"), "train_dataset": Dataset.from_list(case.data)},
        per_device_train_batch_size=4,
        gradient_accumulation_steps=len(case.rows) // updates // 4 // processes,
        max_completion_length=host_case.BUDGET,
        max_steps=updates,
        learning_rate=0.0,
    )
    trainer.rows, trainer.shuffle_dataset = case.rows, False
    return trained(trainer) | {"advantages": torch.tensor(trainer._logs["advantages"], dtype=torch.float64)}


def main(folder):
    rank = int(os.environ["RANK"])
    # A file store opens no port.
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    results = {name: two_rollouts(folder / "model", name, 2, processes=2) for name in methods()}
    results |= {f"case/{recipe}": shared_case(folder / "model", recipe, processes=2) for recipe in RECIPES}
    torch.save(results, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
