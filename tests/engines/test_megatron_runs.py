"""Resuming through verl's own command on its Megatron engine, in bfloat16, with a warm-up and a reference model."""

from pathlib import Path

import pytest
from support.runs import VERL, run

pytestmark = [pytest.mark.slow, pytest.mark.long]
OPTIM = "actor_rollout_ref.actor.optim"
STEPS, SAVED_STEP = 7, 4
COMMAND = [
    *VERL,
    f"--config-dir={Path(__file__).parent / 'conf'}",
    *("+machine=megatron_cpu", "+recipe=abc_grpo", "+task=toy_math", "grpo.kl=k3", "run_dir=out"),
    *(f"{OPTIM}.lr=3e-4", f"{OPTIM}.lr_warmup_steps=3", f"{OPTIM}.lr_decay_style=cosine", f"{OPTIM}.min_lr=1e-4"),
    *(f"trainer.total_training_steps={STEPS}", f"trainer.test_freq={STEPS}", f"trainer.save_freq={SAVED_STEP}"),
    "trainer.default_local_dir=checkpoints",
]


def test_a_resumed_run_repeats_the_unbroken_one(tmp_path, tmp_path_factory):
    unbroken = run(COMMAND, tmp_path_factory.mktemp("unbroken"), timeout=1200).ok()
    checkpoint = unbroken.folder / f"checkpoints/global_step_{SAVED_STEP}"
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"]
    # verl's own class, as in a user's script, so that it is not the `megatron` machine that restores the rate.
    own_script = f"{OPTIM}._target_=verl.workers.config.McoreOptimizerConfig"
    resumed = run([*COMMAND, *resume, own_script, "trainer.val_before_train=false"], tmp_path, timeout=1200).ok()
    for name in ("actor/lr", "actor/grad_norm", "grpo/kl_loss", "grpo/reward"):
        expected = [step[name] for step in unbroken.steps()[SAVED_STEP:]]
        assert len(set(expected)) > 1
        assert [step[name] for step in resumed.steps()[-len(expected) :]] == pytest.approx(expected, rel=1e-6), name
