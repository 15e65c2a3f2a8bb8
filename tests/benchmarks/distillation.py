"""Repeats the manual's figures on distillation: `python -m benchmarks.distillation toy|smollm2 FOLDER`.

`toy` counts the rollouts that `grpo` and `opd` need to pass 0.85 on toy_math. The teacher is what `make demo` trains.
`smollm2` trains SmolLM2-135M-Instruct towards SmolLM2-360M-Instruct, on prompts with no answers.
"""

import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
from support.runs import Run, train

TARGET = 0.85
QUESTIONS = ["What is the capital of Australia?", "Why is the sky blue?", "What is 17 + 25?", "Name three fruits."]


def trained(folder, recipe, *flags):
    """A run that has finished in this folder is not repeated."""
    folder.mkdir(parents=True, exist_ok=True)
    return (
        Run(folder)
        if (folder / "out/finished").exists()
        else train(folder, recipe, *flags, timeout=3600, healthy=False).ok()
    )


def toy(folder):
    teacher = trained(folder / "teacher", "abc_grpo")
    print(f"the teacher: {teacher.accuracies()[-1]:.3f}")
    model = teacher.folder / "out/checkpoints/global_step_30/actor/huggingface"
    for recipe, flags in {"opd": [f"grpo.teacher.model={model}"], "grpo": []}.items():
        run = trained(folder / recipe, recipe, "trainer.test_freq=1", "trainer.total_training_steps=40", *flags)
        rollouts, accuracies = [0, *(step["grpo/rollouts_total"] for step in run.steps())], run.accuracies()
        needed = next((count for count, score in zip(rollouts, accuracies, strict=True) if score > TARGET), None)
        print(f"{recipe}: {accuracies[0]:.3f} to {accuracies[-1]:.3f}; passes {TARGET} after {needed} rollouts")


def smollm2(folder):
    folder.mkdir(parents=True, exist_ok=True)
    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": prompts}), data := folder / "prompts.parquet")
    flags = f"""
        +machine=cpu actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct
        grpo.teacher.model=HuggingFaceTB/SmolLM2-360M-Instruct data.train_files={data} data.val_files={data}
        data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=5 actor_rollout_ref.rollout.n=16
        actor_rollout_ref.actor.optim.lr=2e-5 trainer.total_training_steps=10 trainer.total_epochs=10
        trainer.val_before_train=false trainer.test_freq=-1 trainer.save_freq=-1 seed=1
    """
    steps = trained(folder / "smollm2", "opd", *flags.split()).steps()
    print("reverse KL by step:", *(f"{step['grpo/reverse_kl']:.3f}" for step in steps))


if __name__ == "__main__":
    {"toy": toy, "smollm2": smollm2}[sys.argv[1]](Path(sys.argv[2]).resolve())
