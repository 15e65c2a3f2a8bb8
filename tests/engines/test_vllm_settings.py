"""What we assume of vLLM's limits, and its own parser on the cluster machines' settings. No engine starts."""

import asyncio
from types import SimpleNamespace
from typing import get_args

import pytest
from support.models import random_model, save_setup
from support.rig import composed
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm import SamplingParams
from vllm.config.lora import MaxLoRARanks
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform

from grpo_plugins.core.recipe_files import members
from grpo_plugins.hosts.verl.checks.engines import VLLM_LORA_RANK, VLLM_TEMPERATURES


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    return save_setup(tmp_path_factory.mktemp("setup"), random_model(max_position_embeddings=32768))


@pytest.fixture
def serve(setup, monkeypatch):
    """verl's server, built with no Ray."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that the server's value is undone
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "test"))
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")

    def build(*flags):
        config = composed(*flags, *setup)
        rollout, model = (omega_conf_to_dataclass(config.actor_rollout_ref[name]) for name in ("rollout", "model"))
        return config, vLLMHttpServer(rollout, model, RolloutMode.HYBRID, [], 0, 0, 8, 1, "")

    return build


def test_our_copy_of_vllms_limits_is_right():
    lowest, highest = VLLM_TEMPERATURES
    assert [SamplingParams(temperature=t).temperature for t in (lowest / 2, lowest, highest)] == [
        lowest,
        lowest,
        highest,
    ]
    with pytest.raises(VLLMValidationError, match="temperature"):
        SamplingParams(temperature=highest + 0.01)
    assert max(get_args(MaxLoRARanks)) == VLLM_LORA_RANK


@pytest.mark.parametrize("machine", ["fsdp", "megatron"])
@pytest.mark.parametrize("paper", members("papers"))
def test_vllms_own_parser_takes_the_machines_settings(serve, monkeypatch, paper, machine):
    monkeypatch.setattr(current_platform, "device_type", "cuda")
    config, server = serve(f"+machine={machine}", f"+papers={paper}")
    parsed = []

    async def run_server(arguments):
        parsed.append(arguments)

    server.run_server = run_server
    asyncio.run(server.launch_server())
    (arguments,) = parsed
    assert arguments.max_model_len == config.data.max_prompt_length + config.data.max_response_length
    assert (arguments.logprobs_mode, bool(arguments.enable_lora)) == ("processed_logprobs", False)
