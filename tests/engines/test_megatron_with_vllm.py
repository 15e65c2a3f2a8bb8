"""Megatron trains in bfloat16 and vLLM generates, as on the `megatron` machine, through verl's own command."""

import pytest
from engines.vllm_runs import VllmRun, largest_error
from transformers import AutoModelForCausalLM

from grpo_plugins.core.exports import exported_model
from grpo_plugins.toys.assets import toy_asset

pytestmark = pytest.mark.slow
STEPS = 10


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = [
        "+recipe=abc_grpo",
        "+task=toy_math",
        "grpo.kl=k3",
        f"trainer.total_training_steps={STEPS}",
        f"trainer.save_freq={STEPS}",
    ]
    return VllmRun(tmp_path_factory.mktemp("joint"), *flags, machine="megatron_vllm_cpu", validate=True)


def test_it_learns(run):
    before, after = run.accuracies()
    assert after > before + 0.15
    assert len(run.steps) == STEPS
    assert not any(step["grpo/failed_rows"] for step in run.steps)
    assert run.steps[-1]["grpo/kl_loss"] > 0


def test_the_trained_model_is_found_and_loads(run):
    checkpoint = run.folder / f"saved/global_step_{STEPS}"
    _, loading = AutoModelForCausalLM.from_pretrained(exported_model(checkpoint), output_loading_info=True)
    assert not loading["missing_keys"]


def test_vllm_follows_megatrons_weights_to_within_rounding(run):
    assert max(step["training/rollout_probs_diff_mean"] for step in run.steps) < 1e-2
    assert largest_error(toy_asset("toy_math", "model"), run.rows(STEPS)) > 0.5


def test_it_stays_on_loopback(run):
    run.process.assert_on_loopback()
