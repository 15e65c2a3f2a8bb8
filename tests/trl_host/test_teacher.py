"""Distillation on TRL's real loop, from a teacher of another shape."""

import pytest
import torch
from support import host_case
from support.models import larger_model, save_setup
from support.trl_runs import build, trained

from grpo_plugins import ConfigError, Method


def taught_by(path):
    options = {"distill": {"with_reward": False}}
    return Method.from_config({"loss": "distill", "teacher": {"model": str(path)}, "options": options})


def test_the_teachers_log_probs_are_those_of_transformers(folder, tmp_path):
    teacher = larger_model()
    teacher.save_pretrained(tmp_path)
    host_case.tokenizer().save_pretrained(tmp_path)
    trainer = build(folder, taught_by(tmp_path), temperature=0.7)
    result = trained(trainer)

    (batch,) = (step.micro_batch for step in trainer._buffered_inputs)
    logits = teacher(batch.input_ids).logits[:, :-1].detach() / 0.7
    expected = logits.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0][batch.mask]
    torch.testing.assert_close(batch.teacher_log_probs[batch.mask], expected)
    assert batch.mask.any(1).sum() == 16  # the tied groups too
    gap = (batch.rollout_log_probs[batch.mask] - expected).mean().item()
    assert result["logs"][0]["grpo/reverse_kl"] == pytest.approx(gap, abs=1e-4)
    assert result["gradients"].any()


def test_what_trl_cannot_do_is_refused_by_name(folder, tmp_path):
    save_setup(tmp_path, larger_model())
    refusals = {"opd": "distill needs a teacher", "rlsd": "show_solution gives a teacher hints"}
    for method, message in (refusals | {taught_by(tmp_path / "model"): "another vocabulary"}).items():
        with pytest.raises(ConfigError, match=message):
            build(folder, method)
