"""Runs every gradient comparison on one Ray start: `python -m support.gradient_cases RANKS FOLDER`.

For each case it saves the gradient of every optimiser step, the final weights and the metrics.
"""

import math
import random
import sys
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path
from typing import get_args

import ray
import torch
from torch.distributed.tensor import distribute_tensor

from grpo_plugins.core.aggregation import Aggregation
from support import host_case, teacher_cases
from support.host_case import BUDGET, GROUP_SIZE, PROMPTS
from support.models import random_model, save_setup
from support.rig import Row, started

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
CORRECTION = "algorithm.rollout_correction"

BATCHING = {
    "dynamic": [f"{ACTOR}.ppo_max_token_len_per_gpu=160"],
    "static": [
        f"{ACTOR}.use_dynamic_bsz=false",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=2",
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=4",
    ],
}
SCHEDULES = {
    "one_update": [],
    "four_updates": ["grpo.updates_per_rollout=4"],
    "two_epochs": ["grpo.updates_per_rollout=2", f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.shuffle=true"],
}
# The batchings take turns, so that each of them meets every aggregation and every schedule.
SKIPPING = {
    f"{aggregation}/{batching}/{schedule}": [
        f"grpo.aggregation={aggregation}",
        *BATCHING[batching],
        *SCHEDULES[schedule],
    ]
    for (aggregation, schedule), batching in zip(product(get_args(Aggregation), SCHEDULES), cycle(BATCHING))
}
TEMPERATURES = ["grpo.samplers=[multi_temperature]"]
SKIPPING |= {
    "abc": ["grpo.loss=abc", "grpo.updates_per_rollout=4"],
    "weight_cap": ["grpo.rollout_weight_cap=2"],
    "weight_cap_four_updates": ["grpo.rollout_weight_cap=2", "grpo.updates_per_rollout=4"],
    "own_temperature": [
        *TEMPERATURES,
        "grpo.options.multi_temperature.own_temperature=true",
        *SCHEDULES["four_updates"],
    ],
    "kl": ["grpo.kl=kl_by_sign", "grpo.updates_per_rollout=4"],
    "share_of_dead_rows": ["grpo.kl=k3", "grpo.kl_row_share=0.5", "grpo.updates_per_rollout=4"],
    "entropy_bonus": [f"{ACTOR}.entropy_coeff=0.1"],
    "importance_weights": [f"{CORRECTION}.rollout_is=token", "grpo.updates_per_rollout=4"],
    "rejection": [f"{CORRECTION}.rollout_rs=token_k1", f"{CORRECTION}.rollout_rs_threshold='0.1_10'"],
    "bypass": [f"{CORRECTION}.bypass_mode=true", "grpo.updates_per_rollout=4"],
    "shapers": ["grpo.shapers=[overlong,mask_truncated]", "grpo.updates_per_rollout=2"],
}

# Name: (our flags, stock verl's flags). Two epochs, so that the second gradient is off-policy and clipped.
LIKE_VERL = ["grpo.aggregation=token-mean", "grpo.options.ppo.dual_clip=3"]
VERL_KL = [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.1"]
REINFORCE = [f"{CORRECTION}.{flag}" for flag in ("bypass_mode=true", "rollout_is=token", "loss_type=reinforce")]
MEAN_OF_MEANS = f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"
AGAINST_STOCK = {
    "grpo": (LIKE_VERL, []),
    "grpo_static": ([*LIKE_VERL, *BATCHING["static"]], BATCHING["static"]),
    "mean_of_means": (["grpo.options.ppo.dual_clip=3"], [MEAN_OF_MEANS]),
    "dr_grpo": (
        ["grpo.estimator=dr_grpo", "grpo.aggregation=seq-mean-token-sum-norm", "grpo.options.ppo.dual_clip=3"],
        [
            "algorithm.norm_adv_by_std_in_grpo=false",
            f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
            f"{ACTOR}.loss_scale_factor={BUDGET}",
        ],
    ),
    "temperature": ([*LIKE_VERL, f"{ROLLOUT}.temperature=0.5"], [f"{ROLLOUT}.temperature=0.5"]),
    "verl_kl_and_entropy": (
        [*LIKE_VERL, *VERL_KL, f"{ACTOR}.entropy_coeff=0.1"],
        [*VERL_KL, f"{ACTOR}.entropy_coeff=0.1"],
    ),
    "k3": ([*LIKE_VERL, "grpo.kl=k3", "grpo.options.k3.beta=0.1"], VERL_KL),
    "importance_weights": ([*LIKE_VERL, f"{CORRECTION}.rollout_is=token"], [f"{CORRECTION}.rollout_is=token"]),
    "verls_bypass_loss": (
        ["grpo.loss=bypass_mode", "grpo.aggregation=token-mean", *REINFORCE],
        [
            *REINFORCE,
            f"{ACTOR}.policy_loss.loss_mode=bypass_mode",
            f"+{ACTOR}.policy_loss.rollout_correction=${{{CORRECTION}}}",
        ],
    ),
    "verl_names": (
        ["grpo.estimator=rloo", "grpo.loss=gspo"],
        ["algorithm.adv_estimator=rloo", f"{ACTOR}.policy_loss.loss_mode=gspo", MEAN_OF_MEANS],
    ),
}
LOSS, LOW, HIGH = (f"{ACTOR}.{key}" for key in ("policy_loss.loss_mode", "clip_ratio_low", "clip_ratio_high"))
DPPO = "grpo.options.divergence_mask"
LIKE_VERLS_DPPO = [
    "recipe=dppo",
    "grpo.estimator=zscore",
    "grpo.aggregation=token-mean",
    f"{DPPO}.against=old",
    f"{DPPO}.cap=3",
    f"{DPPO}.delta=0.002",
]
# The same, for the methods that verl has too. Always with two epochs.
SAME_METHOD = {
    "gspo": (["recipe=gspo"], [f"{LOSS}=gspo", f"{LOW}=3e-4", f"{HIGH}=4e-4", MEAN_OF_MEANS]),
    "cispo": (["recipe=cispo"], [f"{LOSS}=cispo", f"{LOW}=10"]),
    "sapo": (["recipe=sapo"], [f"{LOSS}=sapo"]),
    "dppo_tv": (LIKE_VERLS_DPPO, [f"{LOSS}=dppo_tv", f"{LOW}=0.002", f"{HIGH}=0.002"]),
    "dppo_kl": ([*LIKE_VERLS_DPPO, f"{DPPO}.divergence=kl"], [f"{LOSS}=dppo_kl", f"{LOW}=0.002", f"{HIGH}=0.002"]),
    "rloo": (["recipe=rloo", *LIKE_VERL], ["algorithm.adv_estimator=rloo"]),
    "capped_weights": ([*LIKE_VERL, "grpo.rollout_weight_cap=2"], [f"{CORRECTION}.rollout_is=token"]),
    "icepop": (
        [*LIKE_VERL, "grpo.corrections=[icepop]"],
        [f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_is_threshold='0.5_5.0'"],
    ),
}
# A recipe caps the weight of stale rows at 2 by itself, and stock verl does when it is asked to.
ASYNCHRONOUS = {
    "colocate_async": (["grpo.trainer=colocate_async"], ["trainer.v1.trainer_mode=colocate_async"]),
    "separate_async": (
        ["grpo.trainer=separate_async", "grpo.updates_per_rollout=2"],
        [
            "trainer.v1.trainer_mode=separate_async",
            "trainer.v1.separate_async.parameter_sync_step=2",
            f"{ACTOR}.ppo_mini_batch_size={PROMPTS // 2}",
        ],
    ),
}
FIELD_RECIPES = {
    name: [f"recipe={name}"] for name in ("gspo", "cispo", "sapo", "dppo", "rloo", "lite_ppo", "olmo3")
} | {
    "gdpo": ["recipe=gdpo", "grpo.options.decoupled.rewards=[reward,acc]"],
    "rl_zvp": ["recipe=rl_zvp", "grpo.updates_per_rollout=2"],
    "pods": ["recipe=pods", "grpo.options.max_variance.keep=2"],
    "scale_rl": ["recipe=scale_rl"],
    "deepseek_v32": ["recipe=deepseek_v32", "grpo.kl=weighted_k3"],
}
TURNS = {name: ["recipe=gigpo", f"grpo.aggregation={name}"] for name in get_args(Aggregation)} | {
    "turn_return": ["recipe=turn_return", "grpo.updates_per_rollout=2"],
    "grpo": [],
}
BASELINES = ("/off", "/stock")
"""These sides run on two ranks only. One rank must give the same gradient."""
DROP_INS = ["algorithm.adv_estimator=zscore", f"{ACTOR}.policy_loss.loss_mode=ppo"]


def make_rows():
    """Of four mini-batches, the second is all ties, and the third has a single group that is not."""
    rng = random.Random(0)
    rewards = [
        [1, 0, 0, 1],
        [1, 1, 1, 1],
        [0, 0, 0, 0],
        [1, 1, 1, 1],
        [0, 0.5, 1, 0.5],
        [0] * 4,
        [1, 0, 0, 0],
        [0, 1, 1, 1],
    ]
    rows = []
    for group, scores in enumerate(rewards):
        prompt = rng.choices(range(2, 50), k=1 + 2 * group % 9)
        for draw, reward in enumerate(scores):
            length = rng.randint(1, BUDGET)
            mask = [1] + [int(rng.random() < 0.85) for _ in range(length - 1)]
            response, sampler = rng.choices(range(2, 50), k=length), [rng.uniform(-5, -3) for _ in range(length)]
            rows.append(Row(group, prompt, response, reward, draw, 0, mask, sampler, (0.5, 0.7, 1.0, 1.3)[draw]))
    rng.shuffle(rows)
    return rows


def as_episodes(rows):
    """Each row as the first of up to three turns, behind a system message. A turn's prompt holds the earlier turns."""
    turns = []
    for row in rows:
        prompt = [9, 8, 7, *row.prompt]
        for number in range(1 + (row.group + row.draw) % 3):
            turns.append(replace(row, prompt=prompt, output=number))
            prompt = [*prompt, *row.response, 2 + number]
    return turns


def walks(rows):
    """Each row as an episode of up to three turns, in both layouts: one row with a tool's tokens, and a row a turn."""
    whole, split = [], []
    for row in rows:
        numbers = range(1 + (row.group + row.draw) % 3)
        said = [[2 + number, *row.response[: 1 + (row.draw + number) % 3]] for number in numbers]
        rewards = [0.25 * (row.draw % 2) * (row.group != 1) for _ in numbers[1:]] + [row.reward]
        extra = {"turn_reward": rewards, "turn_state": [f"room {number * row.draw % 2}" for number in numbers]}
        episode = replace(row, reward=sum(rewards), extra=extra, mask=None, rollout_log_probs=None)
        response, mask = [], []
        for number, turn in enumerate(said):
            split.append(replace(episode, prompt=row.prompt + response, response=turn, output=number))
            response, mask = [*response, *turn, 9], [*mask, *[1] * len(turn), 0]
        whole.append(replace(episode, response=response, mask=mask))
    return {"whole": whole, "split": split}


def start_recording(worker):
    """Back to the first weights, then note each gradient as the optimiser sees it."""
    engine = worker.engine
    parameters = list(engine.module.parameters())
    if not hasattr(worker, "first_weights"):
        # Away from the reference model, so that a KL term has a gradient from the first step.
        worker.first_weights = [1.1 * parameter.detach() for parameter in parameters]
        engine.optimizer.register_step_pre_hook(
            lambda *_: worker.gradients.append(torch.cat([p.grad.full_tensor().flatten() for p in parameters]))
        )
    with torch.no_grad():
        for parameter, first in zip(parameters, worker.first_weights, strict=True):
            parameter.copy_(first)
    engine.optimizer.state.clear()
    worker.gradients, worker.schedule_start = [], engine.lr_scheduler.last_epoch


def recorded(worker):
    weights = torch.cat([parameter.detach().full_tensor().flatten() for parameter in worker.engine.module.parameters()])
    steps = worker.engine.lr_scheduler.last_epoch - worker.schedule_start
    return {"gradients": torch.stack(worker.gradients), "weights": weights, "scheduler_steps": steps}


def load_weights(module, weights):
    module.reshard()  # FSDP may keep the root whole after a forward pass
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(distribute_tensor(weights[name], parameter.device_mesh, parameter.placements))


def load_reference(colocated, weights):
    (reference,) = (worker.ref for worker in colocated.worker_dict.values() if worker.ref is not None)
    load_weights(reference.engine.module, weights)


def hold_weights(worker, weights):
    """These weights at every step, and no gradient clipping."""
    engine = worker.engine
    load_weights(engine.module, weights)
    engine.optimizer_config.clip_grad = math.inf
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    return {name: parameter.numel() for name, parameter in engine.module.named_parameters()}


def shared_case(rig, recipe):
    """The advantages and gradients of the rollout that every host is compared on."""
    case = host_case.case(recipe)
    rows = [
        Row(
            *(row.group, row.prompt, row.response, row.reward, row.draw),
            rollout_log_probs=row.rollout_log_probs,
            temperature=row.temperature,
            extra={"n_constraints": row.n_constraints},
        )
        for row in case.rows
    ]
    # Skipping would take the first mini-batch to be on-policy.
    flags = [f"grpo.{key}={value}" for key, value in host_case.CHANGES.get(recipe, {}).items()]
    flags += [f"grpo.kl={case.method.config.kl or 'null'}", "grpo.skip_dead_work=false"]
    trainer = rig.learner(f"recipe={recipe}", *flags)
    reference, workers = host_case.model("reference").state_dict(), rig.trainer.actor_rollout_wg.workers
    ray.get([worker.__ray_call__.remote(load_reference, reference) for worker in workers])
    rig.on_workers(start_recording)
    sizes = rig.on_workers(hold_weights, host_case.model("old").state_dict())[0]
    update_actor = trainer._update_actor

    def update_at_the_policy(*args, **kwargs):
        rig.on_workers(hold_weights, host_case.model().state_dict())
        return update_actor(*args, **kwargs)

    trainer._update_actor = update_at_the_policy
    rig.learn(trainer, rows)
    steps = rig.on_workers(recorded)[0]["gradients"]
    gradients = [host_case.flat(dict(zip(sizes, step.split(list(sizes.values())), strict=True))) for step in steps]
    return {"advantages": trainer._step.plan.estimate.advantages, "gradients": torch.stack(gradients)}


def main(ranks, folder):
    from grpo_plugins.hosts.verl.learner.worker import PlannedDetachedWorker

    common = [
        "+machine=cpu",
        "+recipe=grpo",
        *save_setup(folder, random_model()),
        f"trainer.n_gpus_per_node={ranks}",
        f"data.train_batch_size={PROMPTS}",
        f"data.max_response_length={BUDGET}",
        f"{ROLLOUT}.n={GROUP_SIZE}",
        "actor_rollout_ref.ref.log_prob_use_dynamic_bsz=true",
        "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu=400",
        # Momentum moves the weights on an empty mini-batch, as Adam does, without magnifying rounding errors.
        f"{ACTOR}.optim.optimizer=SGD",
        f"+{ACTOR}.optim.override_optimizer_config={{momentum:0.9}}",
        f"{ACTOR}.optim.lr=0.1",
    ]
    rows, results = make_rows(), {}
    worker_class = PlannedDetachedWorker if ranks == 2 else None  # which separate_async needs
    with started(*common, "grpo.kl=k3", worker_class=worker_class) as rig:  # the KL gives the workers a reference model

        def run(name, flags, stock=False, rows=rows, prepare=None):
            if ranks == 1 and name.endswith(BASELINES):
                return
            trainer = rig.learner(*flags, stock=True) if stock else rig.learner("grpo.kl=null", *flags)
            more = prepare(rig, trainer) if prepare else {}
            rig.on_workers(start_recording)
            batches = trainer.parameter_sync_step  # separate_async hands a step over in several
            for number in range(batches):
                trainer.local_trigger_step = number
                batch = [row for row in rows if row.group * batches // PROMPTS == number]
                metrics, _ = rig.learn(trainer, batch)
            results[name] = rig.on_workers(recorded)[0] | {"metrics": {k: float(v) for k, v in metrics.items()}}
            results[name] |= more
            results[name]["rows"] = len(rows) if stock else len(trainer._step.plan.rows())

        for name, flags in SKIPPING.items():
            run(f"{name}/on", flags)
            run(f"{name}/off", [*flags, "grpo.skip_dead_work=false"])
        for name, few in {"all_tied": [], "one_live_group": [0]}.items():
            tied = [row if row.group in few else replace(row, reward=0.7) for row in rows]
            run(f"{name}/on", SCHEDULES["four_updates"], rows=tied)
            run(f"{name}/off", [*SCHEDULES["four_updates"], "grpo.skip_dead_work=false"], rows=tied)
        one_row = [row for row in rows if (row.group, row.draw) in ((4, 0), (4, 2))]
        one_row = [
            replace(row, response=[5] * (BUDGET if row.draw else 3), mask=None, rollout_log_probs=None)
            for row in one_row
        ]
        for side, flag in (("on", "true"), ("off", "false")):
            run(f"one_live_row/{side}", ["grpo.shapers=[mask_truncated]", f"grpo.skip_dead_work={flag}"], rows=one_row)

        cut_off = [replace(row, response=[5] * BUDGET, mask=None, rollout_log_probs=None) for row in rows]
        run("all_muted_with_kl", ["grpo.shapers=[mask_truncated]", "grpo.kl=k3"], rows=cut_off)

        verl = ["algorithm.adv_estimator=grpo", f"{ACTOR}.ppo_mini_batch_size={PROMPTS}"]
        for (name, (ours, theirs)), epochs in product(AGAINST_STOCK.items(), (1, 2)):
            run(f"{name}/{epochs}/ours", [*ours, f"{ACTOR}.ppo_epochs={epochs}"])
            run(f"{name}/{epochs}/stock", [*verl, *theirs, f"{ACTOR}.ppo_epochs={epochs}"], stock=True)
        # So few tokens in a micro-batch that the ranks would choose different numbers of them.
        few = [f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.ppo_max_token_len_per_gpu=128"]
        run("episodes/2/ours", [*LIKE_VERL, *few], rows=as_episodes(rows))
        one_mini_batch = f"{ACTOR}.ppo_mini_batch_size={2 * PROMPTS}"  # verl counts rows, not episodes
        run("episodes/2/stock", [*verl, *few, one_mini_batch], stock=True, rows=as_episodes(rows))
        for (name, flags), (layout, episodes) in product(TURNS.items(), walks(rows).items()):
            run(f"turns/{name}/{layout}", flags, rows=episodes)
        run("turns/turn_return/off", [*TURNS["turn_return"], "grpo.skip_dead_work=false"], rows=walks(rows)["split"])
        for name, (ours, theirs) in SAME_METHOD.items():
            run(f"same/{name}/ours", [*ours, "grpo.updates_per_rollout=1", f"{ACTOR}.ppo_epochs=2"])
            run(f"same/{name}/stock", [*verl, *theirs, f"{ACTOR}.ppo_epochs=2"], stock=True)
        for name, (ours, theirs) in ASYNCHRONOUS.items() if worker_class else ():
            run(f"{name}/ours", [*LIKE_VERL, *ours])
            run(f"{name}/stock", [*verl, f"{CORRECTION}.rollout_is=token", *theirs], stock=True)
        # Small micro-batches with every saving, against large ones with none.
        scored = [replace(row, extra={"acc": float(row.reward == 1)}) for row in rows]
        for name, flags in FIELD_RECIPES.items():
            run(f"recipe/{name}/on", [*flags, *BATCHING["static"]], rows=scored)
            run(f"recipe/{name}/off", [*flags, "grpo.skip_dead_work=false"], rows=scored)
        twice = [*verl, f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.clip_ratio_c=1.5", f"{ACTOR}.clip_ratio_high=0.1"]
        run("drop_ins/2/ours", [*twice, *DROP_INS], stock=True)
        run("drop_ins/2/stock", twice, stock=True)

        teacher_cases.run_all(run, folder, rows, verl, BATCHING["static"])

        # Last, because it replaces the reference model and turns gradient clipping off.
        results |= {f"shared/{recipe}": shared_case(rig, recipe) for recipe in host_case.RECIPES}
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
