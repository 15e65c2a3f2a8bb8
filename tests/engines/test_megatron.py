"""Our learner on verl's Megatron engine, with a model that Megatron-Bridge loads, against its FSDP engine."""

import pytest
from engines.megatron_cases import LAYOUTS, MODELS
from engines.recording import assert_a_step_with_nothing_to_learn, assert_same_gradients

pytestmark = pytest.mark.slow


def with_fused_experts(result):
    """Bridge names each expert's weights as a checkpoint does. transformers joins them as it loads one."""
    model = MODELS["qwen3_moe"]()
    loaded = [type(model).from_pretrained(None, config=model.config, state_dict=step) for step in result["gradients"]]
    return result | {"gradients": [step.state_dict() for step in loaded]}


@pytest.mark.parametrize(
    ("layout", "method", "skipping"), [(name, *case) for name, layout in LAYOUTS.items() for case in layout.cases()]
)
def test_every_layout_gives_fsdps_gradient(learners, layout, method, skipping):
    megatron, fsdp = learners[layout][method, skipping], learners[f"fsdp/{LAYOUTS[layout].model}"][method]
    assert_same_gradients(with_fused_experts(megatron) if layout == "expert" else megatron, fsdp)
    for name in ("actor/grad_norm", "actor/loss", "actor/pg_loss", "grpo/optimizer_steps"):
        assert megatron["metrics"][name] == pytest.approx(fsdp["metrics"][name], rel=1e-5, abs=1e-6), name
    assert megatron["lean_head"] == (skipping and layout != "unpacked")
    # Experts on Megatron may have a loss of their own, so their rows all run.
    assert (megatron["metrics"]["grpo/tokens_saved_share"] > 0) == (skipping and layout != "expert")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_all_tied_rollout_takes_its_step(learners, layout):
    assert_a_step_with_nothing_to_learn(learners[layout]["all_tied"])


def test_a_gradient_that_is_not_finite_stops_the_run(learners):
    assert "last checkpoint" in learners["not_finite"]


def test_a_resume_keeps_its_place_in_a_schedule_that_has_grown(learners):
    shares_left = [9 / 10, 8 / 10, 17 / 20, 16 / 20]
    assert learners["resume"] == pytest.approx([0.1 * share for share in shares_left])
