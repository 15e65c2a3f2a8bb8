"""Every model family and Megatron layout on one Ray start: `python -m engines.learner_cases FOLDER [NAME...]`."""

import sys
from pathlib import Path

import torch
from engines import family_cases, megatron_cases, teacher_cases
from engines.rebuilding import keep_one_rank
from support.gradient_cases import ACTOR, BUDGET, GROUP_SIZE, PROMPTS, ROLLOUT
from support.models import random_model, save_setup
from support.rig import started

COMMON = [
    "+recipe=grpo",
    "trainer.n_gpus_per_node=2",
    f"data.train_batch_size={PROMPTS}",
    "data.max_prompt_length=16",
    f"data.max_response_length={BUDGET}",
    f"{ROLLOUT}.n={GROUP_SIZE}",
    f"{ACTOR}.ppo_max_token_len_per_gpu=128",
    "actor_rollout_ref.ref.log_prob_use_dynamic_bsz=true",
    f"{ACTOR}.optim.total_training_steps=10",
    f"{ACTOR}.optim.betas=[0.8,0.9]",
    f"{ACTOR}.optim.weight_decay=0",
    f"{ACTOR}.optim.lr=0.1",
]


def main(folder, chosen):
    found = {}

    def case(name, function, *args):
        if not chosen or name in chosen:
            print("case:", name, file=sys.stderr, flush=True)
            found[name] = function(rig, folder, COMMON, *args)
            torch.save(found, folder / "results.pt")

    # The KL gives the workers a reference model.
    with started("+machine=cpu", *COMMON, *save_setup(folder, random_model()), "grpo.kl=k3") as rig:
        # FSDP comes first, since the Megatron engine changes PyTorch in its process.
        for model in megatron_cases.MODELS:
            case(f"fsdp/{model}", megatron_cases.fsdp_results, model)
        for family in family_cases.FAMILIES:
            case(family, family_cases.family_results, family)
        case("edges", family_cases.learner_edges)
        case("teacher/fsdp", teacher_cases.on_fsdp)
        case("teacher/lora", teacher_cases.on_fsdp, *teacher_cases.LORA)
        for kind in teacher_cases.SPLITS:
            case(f"teacher/{kind}", teacher_cases.split_on_megatron, kind)
        for layout in megatron_cases.TWO_RANKS:
            case(layout, megatron_cases.layout_results, layout)
        case("not_finite", megatron_cases.error_for_a_gradient_that_is_not_finite)
        case("resume", megatron_cases.rates_around_a_resume)
        keep_one_rank(rig)
        case("one_rank", megatron_cases.layout_results, "one_rank")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
