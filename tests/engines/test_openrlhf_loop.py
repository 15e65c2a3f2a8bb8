"""OpenRLHF's own Ray loop, with DeepSpeed and vLLM, trains a recipe. Its packages come from its own environment."""

import ast
import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

import pytest
from engines import vllm_on_cpu
from support.runs import CLI, environment, run

from grpo_plugins.hosts.verl.local import network
from grpo_plugins.toys.assets import toy_asset

pytestmark = [pytest.mark.slow, pytest.mark.long]
PROMPTS = 16
REWARD = """
from grpo_plugins.toys.arithmetic import score

def reward_func(queries, prompts, labels):
    reward = score("toy_math", queries[0].answer, labels[0]["ground_truth"])
    return {"rewards": reward, "scores": reward}
"""


@pytest.fixture
def variables(tmp_path):
    """For a patched copy of OpenRLHF, and a Ray that stays on loopback."""
    (packages,) = Path(sys.prefix).with_name(".venv-openrlhf").glob("lib/*/site-packages")
    shutil.copytree(packages / "openrlhf", tmp_path / "openrlhf")
    vllm_on_cpu.install(tmp_path, general_plugin="engines.openrlhf_on_cpu:prepare_engine")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks the clouds' metadata addresses
    variables = environment(tmp_path, packages, HOME=str(tmp_path), DS_ACCELERATOR="cpu", **network.ENVIRONMENT)
    variables |= {"TORCHDYNAMO_DISABLE": "1", "VLLM_REQUEST_LOG": str(tmp_path / "requests.jsonl")}
    # Ray would refuse logical GPUs, and each process would compile PyTorch's source again.
    for name in ("CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    run([*CLI, "openrlhf", "patch"], tmp_path, variables).ok()
    return variables


def train(folder, variables, recipe, task, steps, options, more_flags):
    """Returns each step's metrics. `options` go to `grpo-plugins openrlhf flags`."""
    options = f"--prompts {PROMPTS} --prompt-length 64 --response-length 12 {options}".split()
    flags = run([*CLI, "openrlhf", "flags", recipe, *options], folder, variables).ok().stdout.split()
    flags += ["--actor.model_name_or_path", str(toy_asset(task, "model"))]
    flags += ["--data.prompt_dataset", str(toy_asset(task, "train.parquet"))]
    flags += f"""
        --data.max_samples {steps * PROMPTS} --train.micro_batch_size 32 --rollout.micro_batch_size 32
        --actor.num_gpus_per_node 1 --ref.num_gpus_per_node 1 --ds.attn_implementation sdpa
        --actor.adam.lr 2e-4 --actor.lr_scheduler constant --ckpt.output_dir trained
        --vllm.num_engines 1 --vllm.tensor_parallel_size 1 --vllm.enforce_eager {more_flags}
    """.split()
    done = run([sys.executable, "-m", "engines.openrlhf_on_cpu", *flags], folder, variables, timeout=1200).ok()
    done.assert_on_loopback()
    assert (folder / "trained/config.json").exists()
    logged = re.findall(r"Global step \d+: (.*)", done.stdout + done.stderr)
    assert len(logged) == steps
    return [ast.literal_eval(step) for step in logged]


def test_abc_grpo_learns(tmp_path, variables):
    (tmp_path / "reward.py").write_text(REWARD)
    reward = "--reward.remote_url reward.py --data.input_key prompt --data.label_key reward_model"
    steps = train(tmp_path, variables, "abc_grpo", "toy_math", 14, "", f"{reward} --data.apply_chat_template")
    assert all("grpo/clip_q4" in step for step in steps)
    # vLLM samples the responses, so their rewards can rise only if the new weights reach it.
    rewards = [step["grpo/reward"] for step in steps]
    assert mean(rewards[-4:]) > mean(rewards[:4]) + 0.1


def test_mdp_grpo_takes_steps_at_its_temperatures_with_a_reference_model(tmp_path, variables):
    steps = train(tmp_path, variables, "mdp_grpo", "toy_constraints", 3, "--task constraints", "")
    requests = [json.loads(line) for line in (tmp_path / "requests.jsonl").read_text().splitlines()]
    assert Counter(request["temperature"] for request in requests) == dict.fromkeys([0.1, 0.4, 0.7, 1.0], 3 * PROMPTS)
    assert len({request["seed"] for request in requests}) == len(requests)
    assert all(step["actor_grad_norm"] > 0 and step["grpo/unscored_rows"] == 0 for step in steps)
    assert steps[-1]["grpo/kl"] > 0
