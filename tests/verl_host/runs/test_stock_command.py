"""verl's own command, with our names and no help from `train`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.plugins import estimator_source, install
from support.probes import SAVE_FIRST_STEP
from support.runs import VERL, environment, run
from support.scripts import ORDINARY
from transformers import AutoModelForCausalLM

from grpo_plugins.core.exports import exported_model
from grpo_plugins.toys.assets import toy_asset

pytestmark = pytest.mark.slow
TOY = ["+machine=cpu", "+task=toy_math", "trainer.val_before_train=false", "trainer.test_freq=-1"]
FILE_LOG = "verl_examples/gsm8k.jsonl"
ACTOR = "actor_rollout_ref.actor"


def test_drop_in_names_and_a_tools_tokens_with_no_recipe(tmp_path):
    install(tmp_path, "their-package", estimator_source("mean_scaled"))
    names = ["algorithm.adv_estimator=mean_scaled", f"{ACTOR}.policy_loss.loss_mode=abc"]
    flags = [
        "trainer.logger=[file]",
        "trainer.total_training_steps=2",
        "actor_rollout_ref.rollout.full_determinism=true",
        "actor_rollout_ref.model.external_lib=support.tool_loop",
        "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
        "+actor_rollout_ref.rollout.agent.agent_loop_manager_class=grpo_plugins.hosts.verl.tool_masks.Manager",
        "reward.reward_manager.source=importlib",
        "reward.reward_manager.module.path=pkg://grpo_plugins.hosts.verl.reward_managers",
    ]
    steps = run([*VERL, *TOY, *ORDINARY, *names, *flags], tmp_path, environment(tmp_path)).ok().steps(FILE_LOG)
    assert len(steps) == 2
    for step in steps:
        assert step["critic/score/mean"] > 0.1
        assert step["actor/grad_norm"] > 0  # so a group's samples differ, even under full_determinism
        assert step["critic/advantages/min"] == pytest.approx(-1, abs=1e-4)  # (0 - mean) / mean
        assert "actor/grpo/clip_q4" in step


def test_a_recipe_added_to_an_ordinary_script_with_lora_and_the_users_own_loop_and_reward(tmp_path):
    (tmp_path / "loops.yaml").write_text("- {name: uneven, _target_: support.probes.UnevenEpisodes}")
    own = [
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={tmp_path / 'loops.yaml'}",
        "actor_rollout_ref.rollout.agent.default_agent_loop=uneven",
        "reward.custom_reward_function.path=pkg://support.probes",
        "reward.custom_reward_function.name=first_draw_wins",
        f"trainer.default_local_dir={tmp_path / 'checkpoints'}",
        *SAVE_FIRST_STEP,
    ]
    flags = ["trainer.logger=[file]", "trainer.total_training_steps=2", "+recipe=abc_grpo"]
    flags += [
        "actor_rollout_ref.model.lora_rank=4",
        "actor_rollout_ref.model.lora.merge=true",
        f"{ACTOR}.optim.lr=3e-3",
    ]
    env = environment(TEST_HOME=str(Path.home()))
    finished = run([*VERL, *TOY, *ORDINARY, *own, *flags], tmp_path, env).ok()
    assert f"{ACTOR}.policy_loss.loss_mode: vanilla -> abc" in finished.stdout
    step = finished.steps(FILE_LOG)[1]
    assert (step["grpo/optimizer_steps"], step["grpo/failed_rows"], step["grpo/unscored_rows"]) == (4, 16, 16)
    assert (step["grpo/source/toy_math/failed_rows"], step["grpo/source/toy_math/reward"]) == (32, pytest.approx(1 / 3))
    assert step["response_length/clip_ratio"] == step["grpo/truncated_share"] < 0.5
    # The reference is the model without its adapter, and the rollout has the adapter merged in.
    assert step["actor/kl_loss"] > 1e-3
    assert step["training/rollout_probs_diff_mean"] < 1e-3
    assert "grpo/clip_q4" in step
    export = exported_model(tmp_path / "checkpoints/global_step_2")
    trained, loading = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    start = AutoModelForCausalLM.from_pretrained(toy_asset("toy_math", "model"))
    assert not any(loading.values())
    moved = trained.model.layers[0].mlp.up_proj.weight - start.model.layers[0].mlp.up_proj.weight.bfloat16()
    assert moved.abs().max() > 1e-3  # the adapter is in it
    # Of five draws, three are left: a win with three outputs, and two losses.
    found = {(row["key"][-3:], round(row["advantages"][0].item(), 3)) for row in torch.load(tmp_path / "first_step.pt")}
    assert found == {("0_0", 1.155), ("0_1", 1.155), ("0_2", 1.155), ("3_0", -0.577), ("4_0", -0.577)}


def test_a_seeded_run_ends_at_the_same_weights_with_skipping_on_and_off(tmp_path):
    def final_weights(skip):
        (folder := tmp_path / skip).mkdir()
        flags = [f"grpo.skip_dead_work={skip}", "trainer.total_training_steps=4", "trainer.default_local_dir=saved"]
        run([*VERL, *TOY, "+recipe=abc_grpo", "actor_rollout_ref.rollout.full_determinism=true", *flags], folder).ok()
        # The engine's own copy, since the Hugging Face one is rounded to bfloat16.
        saved = torch.load(folder / "saved/global_step_4/actor/model_world_size_1_rank_0.pt", weights_only=False)
        return torch.cat([saved[name].to_local().flatten() for name in first])

    first = load_file(Path(toy_asset("toy_math", "model"), "model.safetensors"))
    start = torch.cat([weight.flatten() for weight in first.values()])
    on, off = final_weights("true"), final_weights("false")
    assert (on - off).norm() < 1e-3 * (off - start).norm()
    assert (on - off).norm() < 1e-5 * off.norm()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("+recipe=abc_grpo grpo.loss=abd", "Did you mean abc"),
        ("+recipe=abc_grpo +grpo.options.abc.esp1=0.1", "Did you mean eps1"),
        ("+recipe=abc_grpo grpo.options.abc.eps1=-1", "greater than or equal to 0"),
        (f"+recipe=abc_grpo {ACTOR}.clip_ratio_high=0.28", "grpo.options.abc.eps1"),
        ("+recipe=grpo grpo.estimator=theirs", "their-package"),
        ("algorithm.adv_estimator=theirs", "their-package"),
    ],
)
def test_a_fault_stops_it_before_ray_starts(tmp_path, flags, message):
    install(tmp_path, "their-package", "import no_such_module")
    stopped = run([*VERL, "+machine=cpu", *flags.split()], tmp_path, environment(tmp_path))
    assert stopped.status == 2
    assert message in stopped.stderr.partition("error: ")[2]
    assert "Traceback" not in stopped.stderr
    assert "ray init" not in stopped.stdout
